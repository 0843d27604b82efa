/* SPANK tells a plugin nothing about signals, so a canary child stands among the tasks. linuxproc signals it
 * with them: it passes on what it can catch, and its death shows SIGKILL. One thread listens to the canary,
 * to tasks that find a terminal, and to the lines that hooks have for the user. */
#include "gpuleash.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { CANARY, TERMINAL, LINES, STOP, PIPES };

static int pipes[PIPES][2];
static const struct watch_events *events;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static pid_t canary;
static bool canary_counts;

static void be_canary(pid_t stepd, const sigset_t *all)
{
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != stepd || dup2(pipes[CANARY][1], 0) < 0)
		_exit(0);
	close_fds_from(1);
	prctl(PR_SET_NAME, "leash-canary"); /* linuxproc skips the name slurmstepd. */
	for (;;) {
		int signal = sigwaitinfo(all, NULL);
		unsigned char byte = signal;

		if (signal > 0 && write(0, &byte, 1) < 0)
			continue;
	}
}

static void pass_on_lines(void)
{
	char text[PIPE_BUF + 1], *rest;
	ssize_t length;

	while ((length = read(pipes[LINES][0], text, PIPE_BUF)) > 0) {
		text[length] = '\0';
		for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
			slurm_spank_log("%s", line);
	}
}

/* Takes the lock, and handles whatever has arrived. */
void watch_lock(void)
{
	unsigned char byte;
	ssize_t got = -1;

	pthread_mutex_lock(&lock);
	while (read(pipes[TERMINAL][0], &byte, 1) > 0)
		events->terminal();
	while (canary_counts && (got = read(pipes[CANARY][0], &byte, 1)) > 0)
		events->signalled(byte);
	if (got == 0) {
		canary_counts = false;
		events->killed();
	}
	pass_on_lines();
}

void watch_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static void *listen_to_pipes(void *unused)
{
	struct pollfd ends[PIPES];

	for (int i = 0; i < PIPES; i++)
		ends[i] = (struct pollfd){.fd = pipes[i][0], .events = POLLIN};
	while (!ends[STOP].revents) {
		watch_lock();
		if (!canary_counts)
			ends[CANARY].fd = -1;
		watch_unlock();
		if (poll(ends, PIPES, -1) < 0 && errno != EINTR)
			break;
	}
	return unused;
}

static void release(void)
{
	if (canary > 0) {
		kill(canary, SIGKILL); /* An unreaped child keeps its pid. */
		while (waitpid(canary, NULL, __WCLONE) < 0 && errno == EINTR)
			continue;
	}
	for (int i = 0; i < PIPES * 2; i++) {
		if (pipes[i / 2][i % 2] >= 0)
			close(pipes[i / 2][i % 2]);
	}
}

bool watch_start(const struct watch_events *handlers, bool with_canary)
{
	pid_t stepd = getpid();
	sigset_t all, before;
	bool started = true;

	events = handlers;
	memset(pipes, -1, sizeof(pipes));
	for (int i = 0; started && i < PIPES; i++)
		started = !pipe2(pipes[i], O_CLOEXEC | O_NONBLOCK);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if (started && with_canary && (canary = fork_unseen()) == 0)
		be_canary(stepd, &all);
	canary_counts = canary > 0;
	if (started) {
		close(pipes[CANARY][1]);
		pipes[CANARY][1] = -1;
		started = !(errno = pthread_create(&thread, NULL, listen_to_pipes, NULL));
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!started) {
		note_failure("init", "start the watch");
		release();
	}
	return started;
}

int watch_lines_fd(void)
{
	return pipes[LINES][1];
}

void watch_report_terminal(void)
{
	if (write(pipes[TERMINAL][1], "t", 1) < 0)
		note_failure("task_init", "report a terminal");
}

/* With the lock held. Slurm ends every step with SIGKILL, which by then means nothing. */
void watch_retire_canary(void)
{
	canary_counts = false;
}

void watch_stop(void)
{
	if (write(pipes[STOP][1], "s", 1) < 0)
		pthread_cancel(thread);
	pthread_join(thread, NULL);
	release();
}
