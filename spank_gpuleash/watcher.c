/* The hook that runs beside a step under ReapAt=rank or parent, and sweeps whenever one of its orphans has a GPU. */
#include "gpuleash.h"

#include <glob.h>

/* An audit starts none: `gpuleash health` counts its dead ranks. */
bool watcher_is_wanted(enum reap_at asked)
{
	return asked != AT_JOB && (asked != AT_STEP || shim.settings.watches) && !shim.settings.audits;
}

/* In a task. access() asks the device cgroup too, and does not wake the GPU as open() would. */
bool task_can_reach_a_gpu(void)
{
	bool reachable = false;
	glob_t gpus;

	if (glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &gpus))
		return true; /* Any GPU here is another vendor's, under a name that only the settings know. */
	for (size_t i = 0; !reachable && i < gpus.gl_pathc; i++)
		reachable = !access(gpus.gl_pathv[i], R_OK | W_OK);
	globfree(&gpus);
	return reachable;
}

/* The extern step has no tasks and no record. What pam_slurm_adopt puts into it is known by its cgroup. The watcher
 * ends when slurmstepd does, which closes the pipe. */
void watch_adopted_ranks(void)
{
	char gpus[sizeof(shim.step.gpus)];
	int ends[2];

	if (!recorded_of_job(&shim.step, "gpus", gpus, sizeof(gpus)) || pipe2(ends, O_CLOEXEC))
		return;
	hook_wait(hook_start(shim.epilog, "adopted-rank", &shim.step, "", 0, ends[1]), 0);
	close(ends[1]);
}
