/* Proves that a short step left nothing, which saves starting Python. Only a pid handed out since the step
 * began can be its own. Any doubt gives "no", and the hook scans all of /proc. */
#include "gpuleash.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#define MOST_PIDS 1024
#define MOST_ROUNDS 8
#define RESERVED_PIDS 300 /* The kernel wraps around to here. */

/* /proc/loadavg: "0.03 0.10 0.08 2/412 9187". The last two are the threads alive and the newest pid. */
static long last_pid(long *threads)
{
	char text[128];
	long pid;

	if (read_text("/proc/loadavg", text, sizeof(text)) <= 0 || sscanf(text, "%*s %*s %*s %*d/%ld %ld", threads, &pid) != 2)
		return 0;
	return pid;
}

static unsigned long long forks_since_boot(void)
{
	FILE *stat = fopen("/proc/stat", "re");
	unsigned long long forks = 0;
	char line[4096];

	while (stat && fgets(line, sizeof(line), stat) && sscanf(line, "processes %llu", &forks) != 1)
		continue;
	if (stat)
		fclose(stat);
	return forks;
}

void births_note(struct births *births)
{
	struct statfs owner;
	long threads;

	if (statfs("/proc/loadavg", &owner) || owner.f_type != PROC_SUPER_MAGIC) /* lxcfs gives the host's pids. */
		return;
	births->forks = forks_since_boot();
	births->last_pid = last_pid(&threads);
}

/* After a whole lap, the newest pid can be just past where it began. A lap needs a fork for each free pid, and
 * a thread can keep three from being free: its own, its group's and its session's. */
static bool no_lap_since(const struct births *births, long threads)
{
	unsigned long long forks = forks_since_boot();
	char pid_max[24];

	return births->forks && forks > births->forks && read_text("/proc/sys/kernel/pid_max", pid_max, sizeof(pid_max)) > 0 &&
	       forks - births->forks + 3 * threads + RESERVED_PIDS < strtoull(pid_max, NULL, 10);
}

static bool may_carry(long pid, uint64_t mark, int ignored_bits)
{
	static const char label[] = "Max file locks";
	char path[40], text[4096], *line;

	snprintf(path, sizeof(path), "/proc/%ld/limits", pid);
	if (read_text(path, text, sizeof(text)) < 0)
		return errno != ENOENT && errno != ESRCH;
	line = strstr(text, label);
	return line && strtoull(line + sizeof(label) - 1, NULL, 10) >> ignored_bits == mark >> ignored_bits;
}

/* Oldest first: a process that is gone when its turn comes has had all its children, and they come later. */
bool births_lack_mark(const struct births *births, uint64_t mark, int ignored_bits)
{
	long checked = births->last_pid, threads = 0;

	for (int round = 0; round < MOST_ROUNDS && checked > 0; round++) {
		long newest = last_pid(&threads);

		if (newest < checked || newest - births->last_pid > MOST_PIDS)
			return false;
		if (newest == checked)
			return round > 0 && no_lap_since(births, threads);
		while (checked < newest) {
			if (may_carry(++checked, mark, ignored_bits))
				return false;
		}
	}
	return false;
}
