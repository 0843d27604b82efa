/* A step begins: in slurmstepd, before it forks the tasks. */
#include "gpuleash.h"

#include <slurm/slurm.h>

#define AFTER_GRACE_MS 30000 /* Before a step, on top of GraceSeconds and KillWaitSeconds: to act on SIGTERM. */

struct shim shim = {.earlier_sweep = -1};

/* Without the watch, an interactive step would pass for a plain one, and lose its nohup runs. */
static bool record_and_watch(void)
{
	if (!record_write(&shim.step))
		return false;
	if (step_watch())
		return true;
	record_remove(&shim.step);
	return false;
}

/* The hook returns once earlier leftovers have left the step's GPUs. The tasks wait for it. The deadline is for a
 * hook that hangs. It allows for Slurm's own two times, which are the defaults of gpuleash's. */
static void start_wait_for_gpus(void)
{
	int longest_ms = shim.settings.wait_ms + shim.slurm.kill_wait_ms + shim.slurm.unkillable_ms + AFTER_GRACE_MS;

	shim.earlier_sweep = hook_start(shim.prolog, "before-step", &shim.step, "", 0, shim.active ? watch_lines_fd() : -1);
	shim.earlier_sweep_deadline = now_ms() + longest_ms;
}

/* A cgroup ends all of a step with the step. One node of the step says so, once for the job. */
static bool must_say_keep_is_futile(spank_t spank, enum reap_at asked)
{
	uint32_t node;

	if (asked != AT_JOB || shim.slurm.tracking != BY_CGROUP)
		return false;
	return !spank_get_item(spank, S_JOB_NODEID, &node) && node == 0 && first_to_tell(shim.step.job);
}

void step_begin(spank_t spank, const char *hook_dir, enum reap_at asked)
{
	struct step *step = &shim.step;

	if (geteuid() != 0 || !describe_step(spank, step))
		return;
	step->keep = asked == AT_JOB || step->number == SLURM_BATCH_SCRIPT;
	step->asked = asked;
	snprintf(shim.prolog, sizeof(shim.prolog), "%s/prolog", hook_dir);
	snprintf(shim.epilog, sizeof(shim.epilog), "%s/epilog", hook_dir);
	shim.settings = recorded_settings(step);
	if (shim.settings.off)
		return;
	shim.wants_watcher = watcher_is_wanted(asked);
	if (step->number == SLURM_EXTERN_CONT) {
		if (shim.wants_watcher)
			watch_adopted_ranks();
		return;
	}
	shim.slurm = describe_slurm();
	shim.keep_is_futile = must_say_keep_is_futile(spank, asked);
	shim.active = record_and_watch();
	if (may_have_to_wait(step))
		start_wait_for_gpus();
	births_note(&shim.births);
}
