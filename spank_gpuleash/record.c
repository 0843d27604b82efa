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

/* What the last hook made of the settings. It counts only while the settings file is unchanged. */
enum mode read_mode(int *grace_ms)
{
	char text[512], stamp[96] = "\nsettings=none\n";
	struct stat info;

	if (!stat(SETTINGS_FILE, &info))
		snprintf(stamp, sizeof(stamp), "\nsettings=%llu.%lld.%lld\n", (unsigned long long)info.st_ino,
			 (long long)info.st_size, info.st_ctim.tv_sec * 1000000000LL + info.st_ctim.tv_nsec);
	if (!only_root_writes(STATE_DIR) || read_text(STATE_DIR "/shim", text, sizeof(text)) <= 0 ||
	    strncmp(text, "version=1\n", 10) || !strstr(text, stamp) || !strstr(text, "\nend\n"))
		return MODE_UNKNOWN;
	*grace_ms = number_after(text, "\ngrace=");
	if (strstr(text, "\nmode=off\n"))
		return MODE_OFF;
	return strstr(text, "\nmode=enforce\n") ? MODE_ENFORCE : MODE_AUDIT;
}

static void record_path(char *path, size_t size, const struct step *step, const char *suffix)
{
	snprintf(path, size, STEPS_DIR "/%u.%" PRIx64 "%s", step->job, step->id, suffix);
}

bool record_write(const struct step *step)
{
	char path[96], draft[96], text[1024];
	int fd = -1, length;
	bool written;

	record_path(path, sizeof(path), step, "");
	record_path(draft, sizeof(draft), step, ".new");
	length = snprintf(text, sizeof(text),
			  "version=1\nspace=%s\nnode=%s\njob=%u\nstep=%u\nuid=%u\nstepd=%d\nstepd_start=%llu\nsocket=%s\n"
			  "born=%" PRId64 "\nended=%" PRId64 "\nkeep=%d\ninteractive=%d\ngentle=%d\nend\n",
			  step->space, step->node, step->job, step->number, step->uid, step->stepd, step->stepd_start,
			  step->socket, step->born, step->ended, step->keep, step->interactive, step->gentle);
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

/* A clean step takes its record with it, so the record of a finished step means leftovers, unless its
 * sweep has finished. Other jobs' leftovers were the Prolog's business. */
bool earlier_steps_clean(const struct step *step)
{
	char prefix[16], path[sizeof(STEPS_DIR) + NAME_MAX + 1], text[1024];
	int length = snprintf(prefix, sizeof(prefix), "%u.", step->job);
	DIR *steps = opendir(STEPS_DIR);
	struct dirent *entry;
	bool clean = true;

	while (clean && steps && (entry = readdir(steps))) {
		if (strncmp(entry->d_name, prefix, length))
			continue;
		snprintf(path, sizeof(path), STEPS_DIR "/%s", entry->d_name);
		if (read_text(path, text, sizeof(text)) <= 0 || number_after(text, "\nkeep=") ||
		    number_after(text, "\nswept="))
			continue;
		clean = !number_after(text, "\nended=") &&
			(long long)start_time_of(number_after(text, "\nstepd=")) == number_after(text, "\nstepd_start=");
	}
	if (steps)
		closedir(steps);
	return clean;
}
