/* The shim's files under STATE_DIR. src/gpuleash/node/RECORDS.md gives their format. */
#include "gpuleash.h"

#include <dirent.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/stat.h>

#define STEPS_DIR STATE_DIR "/steps"
#define TOLD_SLOTS 1024
#define JOB_RECORD_BYTES 4096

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

/* Copies the value of a line `key=value`. Returns false if there is none, or if it does not fit. */
static bool record_field(const char *text, const char *key, char *value, size_t size)
{
	size_t key_length = strlen(key), length;

	for (const char *line = text; line; line = strchr(line, '\n')) {
		line += *line == '\n';
		if (strncmp(line, key, key_length) || line[key_length] != '=')
			continue;
		line += key_length + 1;
		if ((length = strcspn(line, "\n")) >= size)
			return false;
		memcpy(value, line, length);
		value[length] = '\0';
		return true;
	}
	return false;
}

/* Reads the Prolog's record of the step's job. Returns false unless it is root's, and of this boot. */
static bool read_job_record(const struct step *step, char *text, size_t size)
{
	char path[192], space[sizeof(step->space)];

	snprintf(path, sizeof(path), STATE_DIR "/jobs/%u.%s", step->job, step->node);
	return read_text(path, text, size) > 0 && only_root_writes(STATE_DIR) && only_root_writes(STATE_DIR "/jobs") &&
	       record_field(text, "space", space, sizeof(space)) && !strcmp(space, step->space);
}

/* Copies what the Prolog recorded for the step's job under that key. Returns false if that is nothing. */
bool recorded_of_job(const struct step *step, const char *key, char *value, size_t size)
{
	char text[JOB_RECORD_BYTES];

	return read_job_record(step, text, sizeof(text)) && record_field(text, key, value, size) && value[0];
}

static bool field_is(const char *text, const char *key, const char *wanted)
{
	char value[16];

	return record_field(text, key, value, sizeof(value)) && !strcmp(value, wanted);
}

struct settings recorded_settings(const struct step *step)
{
	char text[JOB_RECORD_BYTES], wait_ms[16];

	if (!read_job_record(step, text, sizeof(text)))
		return (struct settings){0};
	return (struct settings){
		.off = field_is(text, "mode", "off"),
		.audits = field_is(text, "mode", "audit"),
		.watches = field_is(text, "reap_at", "rank") || field_is(text, "reap_at", "parent"),
		.tied = field_is(text, "tied", "1"),
		.wait_ms = record_field(text, "wait_ms", wait_ms, sizeof(wait_ms)) ? atoi(wait_ms) : 0,
	};
}

/* Returns true once for each job. The file has a slot for each job id modulo TOLD_SLOTS, so it needs no tidying. */
bool first_to_tell(uint32_t job)
{
	off_t slot = job % TOLD_SLOTS * sizeof(job);
	uint32_t last = 0;
	bool told;
	int fd;

	if (!only_root_writes(STATE_DIR) ||
	    (fd = open(STATE_DIR "/told", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)) < 0)
		return true;
	flock(fd, LOCK_EX); /* Only root can open it, so no user can hold the lock. */
	told = pread(fd, &last, sizeof(last), slot) == sizeof(last) && last == job;
	if (!told && pwrite(fd, &job, sizeof(job), slot) < 0)
		note_failure("record", "write " STATE_DIR "/told");
	close(fd);
	return !told;
}

static void record_path(char *path, size_t size, const struct step *step, const char *suffix)
{
	snprintf(path, size, STEPS_DIR "/%u.%" PRIx64 "%s", step->job, step->id, suffix);
}

/* Signals and statuses are raw: Python says what they mean. */
static int describe(const struct step *step, char *text, size_t size)
{
	int length = snprintf(text, size,
			      "version=1\nspace=%s\nnode=%s\njob=%u\nstep=%u\nuid=%u\nstepd=%d\nstepd_start=%llu\nsocket=%s\n"
			      "born=%" PRId64 "\nended=%" PRId64 "\nkeep=%d\nsession=%d\nreap_at=%s\n"
			      "gpus=%s\npartition=%s\nuser=%s\narray=%s\noutput=%s\nsignals=",
			      step->space, step->node, step->job, step->number, step->uid, step->stepd, step->stepd_start,
			      step->socket, step->born, step->ended, step->keep, step->session,
			      step->asked == AT_STEP ? "" : REAP_AT_WORDS[step->asked], step->gpus, step->partition,
			      step->user, step->array, step->output);

	for (int signal = 1; signal < NSIG; signal++) {
		if (step->signals[signal])
			length += snprintf(text + length, size - length, "%d:%" PRId64 " ", signal, step->signals[signal]);
	}
	length += snprintf(text + length, size - length, "\nfailures=");
	for (const struct failure *one = step->failures; one < step->failures + step->failed; one++)
		length += snprintf(text + length, size - length, "%d:%d:%" PRId64 " ", one->task, one->status, one->time);
	return length + snprintf(text + length, size - length, "\nend\n");
}

static bool replace_file(const char *path, const char *draft, const char *text, int length)
{
	int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
	bool written = fd >= 0 && !fchmod(fd, 0644) && write(fd, text, length) == length && !rename(draft, path);

	if (fd >= 0 && !written)
		unlink(draft);
	if (fd >= 0)
		close(fd);
	return written;
}

/* Once the watch has started, call it with the watch's lock held. If it fails, the record may lack what would spare
 * a process, so start no hook: what the step leaves then goes with its job. */
bool record_write(const struct step *step)
{
	static char text[sizeof(*step) + 48 * (NSIG + MOST_FAILURES)];
	int length = describe(step, text, sizeof(text));
	char path[96], draft[96];

	record_path(path, sizeof(path), step, "");
	record_path(draft, sizeof(draft), step, ".new");
	if (only_root_writes(STATE_DIR) && only_root_writes(STEPS_DIR) && replace_file(path, draft, text, length))
		return true;
	note_failure("record", "write under " STEPS_DIR);
	return false;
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
