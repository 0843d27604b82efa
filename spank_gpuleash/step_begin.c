/* A step begins: in slurmstepd, before it forks the tasks. */
#include "gpuleash.h"

#include <slurm/slurm.h>

#define SETTINGS_WAIT_MS 3000 /* For a hook to read changed settings. */
#define AFTER_GRACE_MS 15000  /* Before a step, on top of GraceSeconds and KillWaitSeconds: for SIGKILL. */

struct shim shim = {.earlier_sweep = -1};

static void load_settings(void)
{
	shim.settings = read_settings(shim.step.partition, false);
	if (shim.settings.mode != MODE_UNKNOWN)
		return;
	hook_wait(hook_start(shim.prolog, "settings", &shim.step, "", 0, -1), now_ms() + SETTINGS_WAIT_MS);
	shim.settings = read_settings(shim.step.partition, true);
}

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
 * hook that hangs. It allows for KillWait, which is the grace if that is not set. */
static void start_wait_for_gpus(void)
{
	int longest_ms = shim.settings.wait_ms + shim.slurm.kill_wait_ms + AFTER_GRACE_MS;

	shim.earlier_sweep = hook_start(shim.prolog, "before-step", &shim.step, "", 0, shim.active ? watch_lines_fd() : -1);
	shim.earlier_sweep_deadline = now_ms() + longest_ms;
}

/* An audit counts dead ranks whatever ReapAt is, to show what ReapAt=rank would gain. */
static bool wants_rank_watcher(enum reap_at asked)
{
	return asked != AT_JOB && (asked == AT_RANK || shim.settings.by_rank || shim.settings.mode == MODE_AUDIT);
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
	step->by_rank = asked == AT_RANK;
	snprintf(shim.prolog, sizeof(shim.prolog), "%s/prolog", hook_dir);
	snprintf(shim.epilog, sizeof(shim.epilog), "%s/epilog", hook_dir);
	load_settings();
	if (shim.settings.mode == MODE_OFF)
		return;
	shim.slurm = describe_slurm();
	shim.dies_with_stepd = shim.settings.mode == MODE_ENFORCE && surely_not_exempt(spank, step->uid, shim.settings.exempt);
	shim.keep_is_futile = must_say_keep_is_futile(spank, asked);
	shim.active = record_and_watch();
	if (may_have_to_wait(step))
		start_wait_for_gpus();
	if (shim.active && wants_rank_watcher(asked))
		step_start_in_background("dead-rank", 0);
	births_note(&shim.births);
}
