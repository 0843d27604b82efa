/* One step's life inside slurmstepd. In every other context `active` stays false, and nothing happens. */
#include "gpuleash.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include <slurm/slurm.h>

#define LONGEST_WAIT_MS 7000  /* After a step: an idle holder goes at 5 s. The sweep then goes on alone. */
#define SHORTEST_WAIT_MS 500  /* Enough for the hook to tell the user. */
#define SETTINGS_WAIT_MS 3000 /* For a hook to read changed settings. */
#define AFTER_GRACE_MS 15000  /* Before a step, on top of GraceSeconds: for SIGKILL and the release. */

static struct step step;
static struct births births;
static struct settings settings;
static bool active, has_canary;
static char prolog[PATH_MAX], epilog[PATH_MAX];
static uint32_t exited;
static int earlier_sweep = -1;
static int64_t earlier_sweep_deadline, terminated_at, time_limit;
static int kill_wait_ms, unkillable_ms = 60000;

/* Slurm's SIGTERM reaches only slurmstepd's descendants, and comes just after a SIGCONT. slurmstepd is an orphan
 * itself, so its parent has the step's. Once the SIGTERM has come there are new ones, and the list says nothing. */
static void note_orphans(void)
{
	char path[64];
	ssize_t length;

	snprintf(path, sizeof(path), "/proc/%d/task/%d/children", getppid(), getppid());
	length = read_text(path, step.orphans, sizeof(step.orphans));
	if (getpid() != step.stepd || length > (ssize_t)sizeof(step.orphans) - 32 || canary_has_more())
		step.orphans[0] = '\0';
}

static void on_signal(int signal)
{
	if (signal == SIGCONT && !terminated_at)
		note_orphans();
	if (signal < NSIG)
		step.signals[signal] = now_ms();
	if (signal == SIGTERM && !terminated_at)
		terminated_at = now_ms();
}

static void start_unawaited(const char *moment, int limit_ms)
{
	int done = hook_start(epilog, moment, &step, "", limit_ms, watch_lines_fd());

	if (done >= 0)
		close(done);
}

/* Slurm has sent SIGKILL to all that linuxproc can see. It drains the node if a task stays. */
static void on_kill(void)
{
	start_unawaited("step-killed", unkillable_ms / 2);
}

static void on_note(const struct note *note)
{
	if (note->kind == NOTE_OUTPUT)
		snprintf(step.output, sizeof(step.output), "%s", note->text);
	else if (note->kind == NOTE_TERMINAL && !step.interactive)
		step.interactive = step.keep = true;
	else
		return;
	record_write(&step);
}

/* One hook takes all the tasks that have failed since the last, so 80 ranks do not start 80 Pythons. */
static int sweep_failures(void)
{
	static char tasks[MOST_FAILURES * 6 + 1];
	int length = 0;

	for (struct failure *one = step.failures; one < step.failures + step.failed; one++) {
		if (one->unswept)
			length += snprintf(tasks + length, sizeof(tasks) - length, "%u ", (uint16_t)one->task);
		one->unswept = false;
	}
	if (!length || step.ended)
		return -1;
	record_write(&step);
	return hook_start(epilog, "after-task", &step, tasks, LONGEST_WAIT_MS, watch_lines_fd());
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

/* The job's environment is its user's text, and must not add lines to a record. */
static void copy_variable(spank_t spank, const char *name, char *value, size_t size)
{
	if (spank_getenv(spank, name, value, size) != ESPANK_SUCCESS || strchr(value, '\n'))
		value[0] = '\0';
}

static bool describe_step(spank_t spank, bool keep)
{
	uint32_t array, index;
	uint64_t random;
	bool batch;

	if (spank_get_item(spank, S_JOB_ID, &step.job) || spank_get_item(spank, S_JOB_STEPID, &step.number) ||
	    spank_get_item(spank, S_JOB_UID, &step.uid) || spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step.tasks) ||
	    step.number == SLURM_EXTERN_CONT)
		return false;
	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) != sizeof(random))
		return false;
	batch = step.number == SLURM_BATCH_SCRIPT;
	step.id = MARK_TAG << MARK_RANDOM_BITS | random >> (64 - MARK_RANDOM_BITS);
	step.stepd = getpid();
	step.stepd_start = start_time_of(step.stepd);
	step.session = getsid(0);
	step.born = now_ms();
	step.keep = keep || batch;
	copy_variable(spank, batch || step.number == SLURM_INTERACTIVE_STEP ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS",
		      step.gpus, sizeof(step.gpus));
	copy_variable(spank, "SLURM_JOB_PARTITION", step.partition, sizeof(step.partition));
	copy_variable(spank, "SLURM_JOB_USER", step.user, sizeof(step.user));
	if (!spank_get_item(spank, S_JOB_ARRAY_ID, &array) && !spank_get_item(spank, S_JOB_ARRAY_TASK_ID, &index) &&
	    index != NO_VAL)
		snprintf(step.array, sizeof(step.array), "%u_%u", array, index);
	find_step_socket(&step);
	return step.stepd_start && describe_space(step.space, sizeof(step.space));
}

void step_begin(spank_t spank, const char *hook_dir, enum reap_at asked)
{
	static const struct watch_events events = {on_signal, on_kill, on_note, sweep_failures};

	if (geteuid() != 0 || !describe_step(spank, asked == AT_JOB))
		return;
	step.by_rank = asked == AT_RANK;
	snprintf(prolog, sizeof(prolog), "%s/prolog", hook_dir);
	snprintf(epilog, sizeof(epilog), "%s/epilog", hook_dir);
	if ((settings = read_settings(step.partition)).mode == MODE_UNKNOWN) {
		hook_wait(hook_start(prolog, "settings", &step, "", 0, -1), now_ms() + SETTINGS_WAIT_MS);
		settings = read_settings(step.partition);
	}
	if (settings.mode == MODE_OFF)
		return;
	has_canary = read_slurm_limits(spank);
	/* Without the watch, an interactive step would pass for a plain one, and lose its nohup runs. */
	if (record_write(&step) && !(active = watch_start(&events, has_canary)))
		record_remove(&step);
	if (may_have_to_wait(&step)) {
		earlier_sweep = hook_start(prolog, "before-step", &step, "", 0, active ? watch_lines_fd() : -1);
		earlier_sweep_deadline = now_ms() + AFTER_GRACE_MS +
					 (settings.grace_ms > kill_wait_ms ? settings.grace_ms : kill_wait_ms);
	}
	if (active && asked != AT_JOB && (step.by_rank || settings.by_rank))
		start_unawaited("dead-rank", 0);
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
	struct note note = {NOTE_TERMINAL, ""};
	char name[16];

	(void)spank;
	if (active && isatty(STDIN_FILENO))
		watch_send(&note);
	note.kind = NOTE_OUTPUT;
	if (active && step.number == SLURM_BATCH_SCRIPT &&
	    readlink("/proc/self/fd/2", note.text, sizeof(note.text) - 1) > 0 && !strchr(note.text, '\n'))
		watch_send(&note);
	/* A parent of 0 is outside the task's PID namespace, and says nothing. */
	if (active && settings.mode == MODE_ENFORCE && !prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == 1 &&
	    step.stepd != 1)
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
	/* With no canary, any failure may have been a cancel, and of unknown age. */
	if (step.signals[SIGKILL] || (!has_canary && step.failed))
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
	bool batch = step.number == SLURM_BATCH_SCRIPT, clean;
	int done = -1, wait_ms;

	watch_lock();
	watch_retire_canary();
	step.ended = now_ms();
	wait_ms = affordable_wait_ms();
	clean = left_nothing(mark_of(0), MARK_TASK_BITS);
	/* A batch step's record stays until the Epilog, because it names the job's output. */
	if (clean && !batch)
		record_remove(&step);
	else
		record_write(&step);
	if (!clean || (batch && job_has_other_records(&step)))
		done = hook_start(epilog, batch ? "after-batch" : "after-step", &step, "", wait_ms, watch_lines_fd());
	watch_unlock();
	hook_wait(done, step.ended + wait_ms);
	watch_lock(); /* Passes on the hook's line while the step's stderr is still open. */
	watch_unlock();
}

void step_task_exited(spank_t spank)
{
	static const struct note note = {NOTE_FAILURE, ""};
	int task, status = 0;
	bool cancelled, unswept = false;

	if (!active)
		return;
	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	watch_lock();
	exited++;
	cancelled = step.signals[SIGKILL] || (terminated_at && now_ms() < terminated_at + kill_wait_ms);
	if (status && step.failed < MOST_FAILURES && !spank_get_item(spank, S_TASK_ID, &task)) {
		unswept = exited < step.tasks && !cancelled && !step.keep && !left_nothing(mark_of(task), 0);
		step.failures[step.failed++] = (struct failure){task, status, now_ms(), unswept};
	}
	watch_unlock();
	if (unswept) /* The thread starts the hook: under contain_spank, this is a process of its own. */
		watch_send(&note);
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
