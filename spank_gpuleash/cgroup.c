/* Takes a child of slurmstepd out of the job's cgroups. There its memory would count against the job's limit, a device
 * cgroup would hide GPUs from it, and proctrack/cgroup would make the step wait for it. */
#include "gpuleash.h"

#define MOUNT "/sys/fs/cgroup"

static void write_zero(const char *path)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);

	if (fd >= 0 && write(fd, "0", 1) < 0)
		errno = 0; /* The hook works where it is, too. */
	if (fd >= 0)
		close(fd);
}

/* Version 2 has one line, `0::/system.slice/slurmstepd.scope/job_7/step_0/slurm`. Slurm keeps `system` beside its jobs
 * for what belongs to none. Version 1 has a line such as `4:memory:/slurm/uid_5/job_7/step_0` for each hierarchy. */
static void leave(char *line)
{
	char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : NULL;
	char *step = path ? strstr(path, "/step_") : NULL, *job, target[PATH_MAX];

	if (!step)
		return;
	*path++ = *step = '\0';
	if ((job = strrchr(path, '/')))
		*job = '\0';
	if (*controllers)
		snprintf(target, sizeof(target), MOUNT "/%s/cgroup.procs", controllers);
	else
		snprintf(target, sizeof(target), MOUNT "%s/system/cgroup.procs", path);
	write_zero(target); /* 0 stands for the writer. */
}

/* It allocates nothing, so a child of fork_unseen may call it. */
void leave_job_cgroups(void)
{
	char text[8192], *rest;

	read_text("/proc/self/cgroup", text, sizeof(text));
	for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
		leave(line);
}

/* slurmstepd shields itself from the OOM killer, and its children inherit that. */
void give_up_oom_shield(void)
{
	write_zero("/proc/self/oom_score_adj");
}
