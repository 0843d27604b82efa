/* A task exits, and at last the step ends: in slurmstepd, or under contain_spank in a child that shares its memory. */
#include "gpuleash.h"

#include <poll.h>

#include <slurm/slurm.h>

#define SHORTEST_WAIT_MS 500    /* Enough for the hook to tell the user. */
#define BEFORE_LIMIT_MS 2000    /* For the job to end in, before its time limit. */
#define CONTROLLER_MS 500       /* For the controller to say when that is. */
#define AFTER_SIGTERM_MS 1500   /* Of the 2 s that srun still has while Slurm has yet to send SIGKILL. */
#define SIGTERM_FOLLOWS_MS 250  /* The longest that Slurm is taken to need from its SIGCONT to its SIGTERM. */
#define SIGTERM_POLL_MS 5

static struct step *const step = &shim.step;
static uint32_t exited;

static int64_t earlier(int64_t a, int64_t b)
{
	return a < b ? a : b;
}

/* srun gives up on the exit status KillWait + 2 s after a cancel, and the time limit makes a job TIMEOUT. */
static int affordable_wait_ms(void)
{
	int64_t now = now_ms(), deadline = now + LONGEST_WAIT_MS;

	deadline = earlier(deadline, now + (step->signals[SIGTERM] ? AFTER_SIGTERM_MS : shim.slurm.kill_wait_ms + 1000));
	/* With no canary, any failure may have been a cancel, and of unknown age. */
	if (step->signals[SIGKILL] || (shim.slurm.tracking != BY_LINUXPROC && step->failed))
		deadline = now;
	if (shim.time_limit)
		deadline = earlier(deadline, shim.time_limit - BEFORE_LIMIT_MS);
	return deadline - now < SHORTEST_WAIT_MS ? SHORTEST_WAIT_MS : deadline - now;
}

/* Under contain_spank the caller may have joined the job's namespaces, where pids mean something else. */
static bool left_nothing(uint64_t mark, int ignored_bits)
{
	char space[sizeof(step->space)];

	return describe_space(space, sizeof(space)) && !strcmp(space, step->space) &&
	       births_lack_mark(&shim.births, mark, ignored_bits);
}

static bool sigterm_is_on_its_way(void)
{
	return !step->signals[SIGTERM] && step->signals[SIGCONT] && now_ms() < step->signals[SIGCONT] + SIGTERM_FOLLOWS_MS;
}

/* Takes the watch's lock once it knows of every signal that may have ended the task. linuxproc signals the tasks'
 * children before the canary, so a task can be gone before the canary's turn comes. */
static void lock_after_signals(void)
{
	watch_lock();
	while (sigterm_is_on_its_way()) {
		watch_unlock();
		poll(NULL, 0, SIGTERM_POLL_MS);
		watch_lock();
	}
}

/* Brings the record up to date, and returns whether a hook has to look for leftovers. */
static bool close_record(void)
{
	bool clean = left_nothing(mark_of(0), MARK_TASK_BITS);

	if (!clean)
		return record_write(step);
	if (step->number != SLURM_BATCH_SCRIPT) {
		record_remove(step);
		return false;
	}
	/* A batch step's record stays until the Epilog, because it names the job's output. */
	record_write(step);
	return job_has_other_records(step);
}

/* Before 23.02 only the controller knows the time limit. It is asked only about a step that is being held up. */
static void wait_for_hook(int done, int64_t deadline)
{
	int64_t shortest = step->ended + SHORTEST_WAIT_MS, limit;

	if (done >= 0 && deadline > shortest && !shim.time_limit && !wait_readable(done, shortest) &&
	    (limit = time_limit_by_controller(step->job, earlier(deadline, now_ms() + CONTROLLER_MS))))
		deadline = earlier(deadline, limit - BEFORE_LIMIT_MS);
	hook_wait(done, deadline);
}

static void end_step(void)
{
	const char *hook = step->number == SLURM_BATCH_SCRIPT ? "after-batch" : "after-step";
	int done = -1, wait_ms;

	watch_lock();
	watch_step_ended();
	step->ended = now_ms();
	wait_ms = affordable_wait_ms();
	if (close_record())
		done = hook_start(shim.epilog, hook, step, "", wait_ms, watch_lines_fd());
	watch_unlock();
	wait_for_hook(done, step->ended + wait_ms);
	watch_lock(); /* Passes on the hook's line while the step's stderr is still open. */
	watch_unlock();
}

static bool is_being_cancelled(void)
{
	return step->signals[SIGKILL] ||
	       (step->signals[SIGTERM] && now_ms() < step->signals[SIGTERM] + shim.slurm.kill_wait_ms);
}

void step_task_exited(spank_t spank)
{
	static const struct note note = {NOTE_FAILURE, ""};
	int task, status = 0;
	bool unswept = false;

	if (!shim.active)
		return;
	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	lock_after_signals();
	exited++;
	if (status && step->failed < MOST_FAILURES && !spank_get_item(spank, S_TASK_ID, &task)) {
		unswept = exited < step->tasks && !is_being_cancelled() && !step->keep && !left_nothing(mark_of(task), 0);
		step->failures[step->failed++] = (struct failure){task, status, now_ms(), unswept};
	}
	watch_unlock();
	if (unswept) /* The thread starts the hook: under contain_spank, this is a process of its own. */
		watch_send(&note);
	if (exited == step->tasks)
		end_step();
}

void step_finish(void)
{
	if (shim.earlier_sweep >= 0)
		close(shim.earlier_sweep);
	shim.earlier_sweep = -1;
	if (!shim.active)
		return;
	if (!step->ended) /* A failed launch skips task_exit. */
		end_step();
	watch_stop(); /* Slurm unloads the plugin next. */
	shim.active = false;
}
