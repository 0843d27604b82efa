/* The shim's files under STATE_DIR. docs/architecture.md gives their format. */
#include "gpuleash.h"

#include <dirent.h>
#include <inttypes.h>
#include <sys/stat.h>

#define STEPS_DIR STATE_DIR "/steps"

static bool only_root_writes(const char *directory)
{
	struct stat info;

	if (lstat(directory, &info) && (mkdir(directory, 0755) ? errno != EEXIST : chmod(directory, 0755)))
		return false;
	errno = EPERM;
	return !lstat(directory, &info) && S_ISDIR(info.st_mode) && info.st_uid == 0 && !(info.st_mode & 022);
}

static long long number_after(const char *text, const char *key)
{
	const char *found = strstr(text, key);

	return found ? strtoll(found + strlen(key), NULL, 10) : 0;
}

/* It counts only while the settings file is unchanged. A partition's own line comes before the general one. */
struct settings read_settings(const char *partition)
{
	static char text[16384];
	char stamp[96] = "\nsettings=none\n", own[160], mode[16], reap_at[16];
	struct settings settings = {MODE_UNKNOWN, 0, false};
	const char *line;
	struct stat info;

	if (!stat(SETTINGS_FILE, &info))
		snprintf(stamp, sizeof(stamp), "\nsettings=%llu.%lld.%lld\n", (unsigned long long)info.st_ino,
			 (long long)info.st_size, info.st_ctim.tv_sec * 1000000000LL + info.st_ctim.tv_nsec);
	if (!only_root_writes(STATE_DIR) || read_text(STATE_DIR "/shim", text, sizeof(text)) <= 0 ||
	    strncmp(text, "version=1\n", 10) || !strstr(text, stamp) || !strstr(text, "\nend\n"))
		return settings;
	snprintf(own, sizeof(own), "\nin.%s=", partition);
	if (!(line = strstr(text, own)) && !(line = strstr(text, "\nin.=")))
		return settings;
	if (sscanf(strchr(line, '=') + 1, "%15s %15s %d", mode, reap_at, &settings.grace_ms) == 3) {
		settings.mode = !strcmp(mode, "off") ? MODE_OFF : !strcmp(mode, "enforce") ? MODE_ENFORCE : MODE_AUDIT;
		settings.by_rank = !strcmp(reap_at, "rank");
	}
	return settings;
}

static void record_path(char *path, size_t size, const struct step *step, const char *suffix)
{
	snprintf(path, size, STEPS_DIR "/%u.%" PRIx64 "%s", step->job, step->id, suffix);
}

/* Signals and statuses are raw: Python says what they mean. `gentle` is for hooks that predate `signals`. */
static int describe(const struct step *step, char *text, size_t size)
{
	bool signalled = false;
	int length = snprintf(text, size,
			      "version=1\nspace=%s\nnode=%s\njob=%u\nstep=%u\nuid=%u\nstepd=%d\nstepd_start=%llu\nsocket=%s\n"
			      "born=%" PRId64 "\nended=%" PRId64 "\nkeep=%d\ninteractive=%d\nsession=%d\nrank=%d\n"
			      "gpus=%s\npartition=%s\nuser=%s\narray=%s\noutput=%s\norphans=%s\nsignals=",
			      step->space, step->node, step->job, step->number, step->uid, step->stepd, step->stepd_start,
			      step->socket, step->born, step->ended, step->keep, step->interactive, step->session,
			      step->by_rank, step->gpus, step->partition, step->user, step->array, step->output,
			      step->orphans);

	for (int signal = 1; signal < NSIG; signal++) {
		if (step->signals[signal])
			length += snprintf(text + length, size - length, "%d:%" PRId64 " ", signal, step->signals[signal]);
		signalled |= step->signals[signal] != 0;
	}
	length += snprintf(text + length, size - length, "\nfailures=");
	for (const struct failure *one = step->failures; one < step->failures + step->failed; one++)
		length += snprintf(text + length, size - length, "%d:%d:%" PRId64 " ", one->task, one->status, one->time);
	return length + snprintf(text + length, size - length, "\ngentle=%d\nend\n", signalled);
}

/* Once the watch has started, call it with the watch's lock held. */
bool record_write(const struct step *step)
{
	static char text[sizeof(*step) + 48 * (NSIG + MOST_FAILURES)];
	int fd = -1, length = describe(step, text, sizeof(text));
	char path[96], draft[96];
	bool written;

	record_path(path, sizeof(path), step, "");
	record_path(draft, sizeof(draft), step, ".new");
	written = only_root_writes(STATE_DIR) && only_root_writes(STEPS_DIR) &&
		  (fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600)) >= 0 &&
		  !fchmod(fd, 0644) && write(fd, text, length) == length && !rename(draft, path);
	if (!written)
		note_failure("record", "write under " STEPS_DIR);
	if (fd >= 0) {
		close(fd);
		if (!written)
			unlink(draft);
	}
	return written;
}

void record_remove(const struct step *step)
{
	char path[96];

	record_path(path, sizeof(path), step, "");
	unlink(path);
}

static bool any_other_record(const struct step *step, bool (*fits)(const char *text))
{
	static char text[65536];
	char prefix[16], own[96], path[sizeof(STEPS_DIR) + NAME_MAX + 1];
	int length = snprintf(prefix, sizeof(prefix), "%u.", step->job);
	DIR *steps = opendir(STEPS_DIR);
	struct dirent *entry;
	bool found = false;

	record_path(own, sizeof(own), step, "");
	while (!found && steps && (entry = readdir(steps))) {
		snprintf(path, sizeof(path), STEPS_DIR "/%s", entry->d_name);
		found = !strncmp(entry->d_name, prefix, length) && strcmp(path, own) &&
			(!fits || (read_text(path, text, sizeof(text)) > 0 && fits(text)));
	}
	if (steps)
		closedir(steps);
	return found;
}

/* A clean step takes its record with it, so the record of a finished step means leftovers. */
static bool is_unswept(const char *text)
{
	return number_after(text, "\nended=") && !number_after(text, "\nkeep=") && !number_after(text, "\nswept=");
}

/* The Prolog leaves a note if it let the job start before its GPUs were free. */
bool may_have_to_wait(const struct step *step)
{
	char note[64];

	snprintf(note, sizeof(note), STATE_DIR "/busy/%u", step->job);
	return !access(note, F_OK) || any_other_record(step, is_unswept);
}

bool job_has_other_records(const struct step *step)
{
	return any_other_record(step, NULL);
}
