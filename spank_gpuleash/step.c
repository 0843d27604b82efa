/* One step's life inside slurmstepd. In every other context `active` stays false, and nothing happens. */
#include "gpuleash.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include <slurm/slurm.h>

#define LONGEST_WAIT_MS 5000  /* After a step. The sweep then goes on alone. */
#define SHORTEST_WAIT_MS 500  /* Enough for the hook to tell the user. */
#define SETTINGS_WAIT_MS 3000 /* For a hook to read changed settings. */
#define AFTER_GRACE_MS 15000  /* Before a step, on top of GraceSeconds: for SIGKILL and the release. */
#define TIMED_OUT 124         /* The exit code of timeout(1), which has sent SIGTERM to its whole group. */

static struct step step;
static struct births births;
static bool active;
static enum mode mode;
static char prolog[PATH_MAX], epilog[PATH_MAX];
static uint32_t exited;
static int earlier_sweep = -1;
static int64_t earlier_sweep_deadline, terminated_at, killed_at, time_limit;
static int kill_wait_ms, unkillable_ms = 60000;

static bool asks_to_stop(int signal)
{
	return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT ||
	       signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGALRM || signal == SIGXCPU ||
	       (signal >= SIGRTMIN && signal <= SIGRTMAX);
}

static void on_signal(int signal)
{
	step.gentle |= asks_to_stop(signal);
	if (signal == SIGTERM && !terminated_at)
		terminated_at = now_ms();
}

static void start_unawaited(const char *moment, int task, int limit_ms)
{
	int done = hook_start(epilog, moment, &step, task, limit_ms, watch_lines_fd());

	if (done >= 0)
		close(done);
}

/* Slurm has sent SIGKILL to all that linuxproc can see. It drains the node if a task stays. */
static void on_kill(void)
{
	killed_at = now_ms();
	start_unawaited("step-killed", -1, unkillable_ms / 2);
}

static void on_terminal(void)
{
	if (step.interactive)
		return;
	step.interactive = step.keep = true;
	record_write(&step);
}

/* Returns whether linuxproc tracks the step. Slurm loads a plugin only into the release whose headers built
 * it, so the layout of slurm_conf is the one compiled in. */
static bool read_slurm_limits(spank_t spank)
{
	const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
	char text[24];

	if (spank_getenv(spank, "SLURM_JOB_END_TIME", text, sizeof(text)) == ESPANK_SUCCESS) { /* From 23.02. */
		long long end = strtoll(text, NULL, 10), now = time(NULL);

		if (end > now && end - now < INT32_MAX)
			time_limit = now_ms() + (end - now) * 1000;
	}
	if (!conf)
		return true;
	kill_wait_ms = conf->kill_wait * 1000;
	if (conf->unkillable_timeout)
		unkillable_ms = conf->unkillable_timeout * 1000;
	return !conf->proctrack_type || strstr(conf->proctrack_type, "linuxproc");
}

static bool describe_step(spank_t spank, bool keep)
{
	uint64_t random;

	if (spank_get_item(spank, S_JOB_ID, &step.job) || spank_get_item(spank, S_JOB_STEPID, &step.number) ||
	    spank_get_item(spank, S_JOB_UID, &step.uid) || spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step.tasks) ||
	    step.number == SLURM_EXTERN_CONT)
		return false;
	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) != sizeof(random))
		return false;
	step.id = MARK_TAG << MARK_RANDOM_BITS | random >> (64 - MARK_RANDOM_BITS);
	step.stepd = getpid();
	step.stepd_start = start_time_of(step.stepd);
	step.born = now_ms();
	step.keep = keep || step.number == SLURM_BATCH_SCRIPT;
	find_step_socket(&step);
	return step.stepd_start && describe_space(step.space, sizeof(step.space));
}

void step_begin(spank_t spank, const char *hook_dir, bool keep)
{
	static const struct watch_events events = {on_signal, on_kill, on_terminal};
	int grace_ms = 0;

	if (geteuid() != 0 || !describe_step(spank, keep))
		return;
	snprintf(prolog, sizeof(prolog), "%s/prolog", hook_dir);
	snprintf(epilog, sizeof(epilog), "%s/epilog", hook_dir);
	if ((mode = read_mode(&grace_ms)) == MODE_UNKNOWN) {
		hook_wait(hook_start(prolog, "settings", &step, -1, 0, -1), now_ms() + SETTINGS_WAIT_MS);
		mode = read_mode(&grace_ms);
	}
	if (mode == MODE_OFF)
		return;
	if (!earlier_steps_clean(&step)) {
		earlier_sweep = hook_start(prolog, "before-step", &step, -1, 0, -1);
		earlier_sweep_deadline = now_ms() + grace_ms + AFTER_GRACE_MS;
	}
	if (!record_write(&step))
		return;
	/* Without the watch, an interactive step would pass for a plain one, and lose its nohup runs. */
	if (!(active = watch_start(&events, read_slurm_limits(spank))))
		record_remove(&step);
	births_note(&births);
}

static uint64_t mark_of(int task)
{
	return step.id << MARK_TASK_BITS | ((uint64_t)task & ((1 << MARK_TASK_BITS) - 1));
}

/* Only the soft limit carries the mark: a lowered hard limit would make `ulimit -x unlimited` fail. */
void step_mark_task(spank_t spank)
{
	struct rlimit locks;
	int task;

	if (!active || spank_get_item(spank, S_TASK_ID, &task) || getrlimit(RLIMIT_LOCKS, &locks))
		return;
	locks.rlim_cur = mark_of(task);
	if (locks.rlim_max < locks.rlim_cur)
		locks.rlim_max = RLIM_INFINITY;
	if (setrlimit(RLIMIT_LOCKS, &locks))
		note_failure("task_init_privileged", "mark the task");
}

/* Runs in the task, after the last change of credentials, which would clear the death signal. */
void step_start_task(spank_t spank)
{
	char name[16];

	(void)spank;
	if (active && isatty(STDIN_FILENO))
		watch_report_terminal();
	/* A parent of 0 is outside the task's PID namespace, and says nothing. */
	if (active && mode == MODE_ENFORCE && !prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == 1 && step.stepd != 1)
		_exit(128 + SIGKILL);
	/* The task waits, not slurmstepd, which must go on answering Slurm. linuxproc signals nothing that is
	 * named slurmstepd, so the task goes by another name meanwhile. */
	if (earlier_sweep >= 0 && !prctl(PR_GET_NAME, name)) {
		prctl(PR_SET_NAME, "gpuleash-wait");
		hook_wait(earlier_sweep, earlier_sweep_deadline);
		prctl(PR_SET_NAME, name);
	}
}

static int64_t earlier(int64_t a, int64_t b)
{
	return a < b ? a : b;
}

/* srun gives up on the exit status KillWait + 2 s after a cancel, and the time limit makes a job TIMEOUT. */
static int affordable_wait_ms(void)
{
	int64_t now = now_ms(), deadline = now + LONGEST_WAIT_MS;

	deadline = earlier(deadline, (terminated_at ? terminated_at : now) + kill_wait_ms + 1000);
	if (killed_at)
		deadline = now;
	if (time_limit > now)
		deadline = earlier(deadline, time_limit - 2000);
	return deadline - now < SHORTEST_WAIT_MS ? SHORTEST_WAIT_MS : deadline - now;
}

/* Under contain_spank the caller may have joined the job's namespaces, where pids mean something else. */
static bool left_nothing(uint64_t mark, int ignored_bits)
{
	char space[sizeof(step.space)];

	return describe_space(space, sizeof(space)) && !strcmp(space, step.space) &&
	       births_lack_mark(&births, mark, ignored_bits);
}

static void end_step(void)
{
	int done = -1, wait_ms;

	watch_lock();
	watch_retire_canary();
	step.ended = now_ms();
	wait_ms = affordable_wait_ms();
	/* An interactive step's record stays: it shows that its job may be using a shared tmux server. */
	if (!step.interactive && left_nothing(mark_of(0), MARK_TASK_BITS)) {
		record_remove(&step);
	} else {
		record_write(&step);
		if (!step.keep || step.number == SLURM_BATCH_SCRIPT)
			done = hook_start(epilog, step.keep ? "after-batch" : "after-step", &step, -1, wait_ms,
					  watch_lines_fd());
	}
	watch_unlock();
	hook_wait(done, step.ended + wait_ms);
	watch_lock(); /* Passes on the hook's line while the step's stderr is still open. */
	watch_unlock();
}

void step_task_exited(spank_t spank)
{
	int task, status = 0;
	bool cancelled;

	if (!active)
		return;
	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	watch_lock();
	/* A shell passes on its child's death signal as 128 + N. */
	step.gentle |= asks_to_stop(WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128);
	step.gentle |= WIFEXITED(status) && WEXITSTATUS(status) == TIMED_OUT;
	cancelled = killed_at || (terminated_at && now_ms() < terminated_at + kill_wait_ms);
	if (++exited < step.tasks && status && !cancelled && !step.keep &&
	    !spank_get_item(spank, S_TASK_ID, &task) && !left_nothing(mark_of(task), 0))
		start_unawaited("after-task", task, LONGEST_WAIT_MS);
	watch_unlock();
	if (exited == step.tasks)
		end_step();
}

void step_finish(void)
{
	if (earlier_sweep >= 0)
		close(earlier_sweep);
	earlier_sweep = -1;
	if (!active)
		return;
	if (!step.ended) /* A failed launch skips task_exit. */
		end_step();
	watch_stop(); /* Slurm unloads the plugin next. */
	active = false;
}
