/* Inside each task, between slurmstepd's fork and the exec. What a task learns, it sends to the watch as a note. */
#include "gpuleash.h"

#include <sys/prctl.h>
#include <sys/resource.h>

#include <slurm/slurm.h>

#define KEEP_IS_FUTILE                                                                                           \
	"gpuleash: GPULEASH=job cannot keep processes after their step here, because Slurm's proctrack/cgroup " \
	"ends them. Start a process that must outlive a step from the batch script, or leave its step running.\n"

uint64_t mark_of(int task)
{
	return shim.step.id << MARK_TASK_BITS | ((uint64_t)task & ((1 << MARK_TASK_BITS) - 1));
}

/* Only the soft limit carries the mark: a lowered hard limit would make `ulimit -x unlimited` fail. */
void task_mark(spank_t spank)
{
	struct rlimit locks;
	int task;

	if (!shim.active || spank_get_item(spank, S_TASK_ID, &task) || getrlimit(RLIMIT_LOCKS, &locks))
		return;
	locks.rlim_cur = mark_of(task);
	if (locks.rlim_max < locks.rlim_cur)
		locks.rlim_max = RLIM_INFINITY;
	if (setrlimit(RLIMIT_LOCKS, &locks))
		note_failure("task_init_privileged", "mark the task");
}

static bool is_first_on_node(spank_t spank)
{
	int task;

	return !spank_get_item(spank, S_TASK_ID, &task) && task == 0;
}

static void note_start(void)
{
	static const struct note note = {NOTE_STARTED, ""};

	watch_send(&note);
}

static void note_gpu(void)
{
	static const struct note note = {NOTE_REACHES_GPU, ""};

	if (shim.wants_watcher && task_can_reach_a_gpu())
		watch_send(&note);
}

static void note_terminal(void)
{
	static const struct note note = {NOTE_TERMINAL, ""};

	if (isatty(STDIN_FILENO))
		watch_send(&note);
}

static void note_output(void)
{
	struct note note = {NOTE_OUTPUT, ""};

	if (readlink("/proc/self/fd/2", note.text, sizeof(note.text) - 1) > 0 && !strchr(note.text, '\n'))
		watch_send(&note);
}

/* From 23.02, Slurm sets it, but only in the task's copy of the environment. */
static void note_time_limit(spank_t spank)
{
	struct note note = {NOTE_TIME_LIMIT, ""};

	if (spank_getenv(spank, "SLURM_JOB_END_TIME", note.text, sizeof(note.text)) == ESPANK_SUCCESS)
		watch_send(&note);
}

/* SIGTERM lets a task save its work. What stays goes with the job.
 * slurmstepd may have died already. A parent of 0 is outside the task's PID namespace, and says nothing. */
static void die_with_stepd(void)
{
	if (!prctl(PR_SET_PDEATHSIG, SIGTERM) && getppid() == 1 && shim.step.stepd != 1)
		_exit(128 + SIGTERM);
}

/* The task waits, not slurmstepd, which must go on answering Slurm. linuxproc signals nothing that is
 * named slurmstepd, so the task goes by another name meanwhile. */
static void wait_for_gpus(void)
{
	char name[16];

	if (prctl(PR_GET_NAME, name))
		return;
	prctl(PR_SET_NAME, "gpuleash-wait");
	hook_wait(shim.earlier_sweep, shim.earlier_sweep_deadline);
	prctl(PR_SET_NAME, name);
}

/* It runs after the last change of credentials, which would clear the death signal. */
void task_start(spank_t spank)
{
	if (shim.keep_is_futile && is_first_on_node(spank))
		dprintf(STDERR_FILENO, KEEP_IS_FUTILE);
	if (shim.active) {
		note_terminal();
		note_gpu();
		if (shim.step.number == SLURM_BATCH_SCRIPT)
			note_output();
		if (is_first_on_node(spank)) {
			note_start();
			note_time_limit(spank);
		}
		if (shim.settings.tied)
			die_with_stepd();
	}
	if (shim.earlier_sweep >= 0)
		wait_for_gpus();
}
