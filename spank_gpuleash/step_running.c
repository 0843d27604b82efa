/* While the tasks run: what to do about Slurm's signals, the tasks' notes and failed tasks.
 * The watch calls these with its lock held. */
#include "gpuleash.h"

static struct step *const step = &shim.step;

/* Nobody waits for this hook. */
static void start_in_background(const char *hook, int limit_ms)
{
	int done = hook_start(shim.epilog, hook, step, "", limit_ms, watch_lines_fd());

	if (done >= 0)
		close(done);
}

static void on_signal(int signal)
{
	if (!step->signals[signal])
		step->signals[signal] = now_ms();
}

/* Slurm has sent SIGKILL to all that linuxproc can see. It drains the node if a task stays. */
static void on_kill(void)
{
	start_in_background("step-killed", shim.slurm.unkillable_ms / 2);
}

static void on_note(const struct note *note)
{
	if (note->kind == NOTE_TIME_LIMIT) {
		shim.time_limit = time_limit_from(strtoll(note->text, NULL, 10));
	} else if (note->kind == NOTE_REACHES_GPU && shim.wants_watcher) {
		shim.wants_watcher = false;
		start_in_background("dead-rank", 0);
	} else if (note->kind == NOTE_OUTPUT) {
		snprintf(step->output, sizeof(step->output), "%s", note->text);
		record_write(step);
	} else if (note->kind == NOTE_TERMINAL && !step->keep) {
		step->keep = true;
		record_write(step);
	}
}

/* One hook takes all the tasks that have failed since the last, so 80 ranks do not start 80 Pythons. */
static int sweep_failures(void)
{
	static char tasks[MOST_FAILURES * 6 + 1];
	int length = 0;

	for (struct failure *one = step->failures; one < step->failures + step->failed; one++) {
		if (one->unswept)
			length += snprintf(tasks + length, sizeof(tasks) - length, "%u ", (uint16_t)one->task);
		one->unswept = false;
	}
	if (!length || step->ended || !record_write(step))
		return -1;
	return hook_start(shim.epilog, "after-task", step, tasks, LONGEST_WAIT_MS, watch_lines_fd());
}

bool step_watch(void)
{
	static const struct watch_events events = {on_signal, on_kill, on_note, sweep_failures};

	return watch_start(&events, shim.slurm.tracking == BY_LINUXPROC);
}
