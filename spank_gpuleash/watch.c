/* One thread watches the canary, and listens to the tasks' notes, and to the lines that hooks have for the user. */
#include "gpuleash.h"

#include <poll.h>
#include <pthread.h>

#define CONFIRM_MS 250 /* For linuxproc to get from the canary to its twin. */

enum { NOTES, LINES, STOP, PIPES, CANARY = PIPES, SWEEP, ENDS };

static int pipes[PIPES][2];
static const struct watch_events *events;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static bool canary_counts;
static int64_t canary_died;
/* slurmstepd's stderr becomes the job's only just before it forks the tasks. Until then, lines wait in their pipe. */
static bool user_can_read;

static void pass_on_lines(void)
{
	char text[PIPE_BUF + 1], *rest;
	ssize_t length;

	while (user_can_read && (length = read(pipes[LINES][0], text, PIPE_BUF)) > 0) {
		text[length] = '\0';
		for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
			slurm_spank_log("%s", line);
	}
}

static void look_at_canary(void)
{
	uint64_t sent = canary_signals();
	char nothing;

	for (int signal = 1; signal < NSIG && signal <= 64; signal++) {
		if (sent & 1ULL << (signal - 1))
			events->signalled(signal);
	}
	if (!canary_died && read(canary_fd(), &nothing, 1) == 0)
		canary_died = now_ms();
	if (canary_died && canaries_saw_slurm())
		events->signalled(SIGKILL);
}

static void handle_arrivals(void)
{
	static struct note note;

	while (read(pipes[NOTES][0], &note, sizeof(note)) == sizeof(note)) {
		note.text[sizeof(note.text) - 1] = '\0';
		user_can_read = true; /* Every note follows the start of a task. */
		events->noted(&note);
	}
	if (canary_counts)
		look_at_canary();
	pass_on_lines();
}

/* Takes the lock, and handles whatever has arrived. */
void watch_lock(void)
{
	pthread_mutex_lock(&lock);
	handle_arrivals();
}

void watch_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

/* Returns how long to wait before asking again, or -1. */
static int look_into_death(void)
{
	int64_t left = canary_died + CONFIRM_MS - now_ms();

	if (!canary_counts || !canary_died)
		return -1;
	if (left > 0)
		return left;
	if (canaries_saw_slurm()) {
		canary_counts = false;
		events->killed();
	} else {
		canaries_stop();
		canary_counts = canaries_start();
		canary_died = 0;
	}
	return -1;
}

/* One hook for failed tasks at a time. */
static void sweep_in_turn(struct pollfd *sweep)
{
	if (sweep->revents) {
		close(sweep->fd);
		*sweep = (struct pollfd){.fd = -1, .events = POLLIN};
	}
	if (sweep->fd < 0)
		sweep->fd = events->sweep_failures();
}

static void *listen_to_pipes(void *unused)
{
	struct pollfd ends[ENDS];

	for (int i = 0; i < ENDS; i++)
		ends[i] = (struct pollfd){.fd = i < PIPES ? pipes[i][0] : -1, .events = POLLIN};
	while (!ends[STOP].revents) {
		int timeout;

		watch_lock();
		timeout = look_into_death();
		ends[LINES].fd = user_can_read ? pipes[LINES][0] : -1;
		ends[CANARY].fd = canary_counts && !canary_died ? canary_fd() : -1;
		sweep_in_turn(&ends[SWEEP]);
		watch_unlock();
		if (poll(ends, ENDS, timeout) < 0 && errno != EINTR)
			break;
	}
	if (ends[SWEEP].fd >= 0)
		close(ends[SWEEP].fd);
	return unused;
}

static void release(void)
{
	canaries_stop();
	for (int i = 0; i < PIPES * 2; i++) {
		if (pipes[i / 2][i % 2] >= 0)
			close(pipes[i / 2][i % 2]);
	}
}

bool watch_start(const struct watch_events *handlers, bool with_canary)
{
	sigset_t all, before;
	bool started = true;

	events = handlers;
	memset(pipes, -1, sizeof(pipes));
	for (int i = 0; started && i < PIPES; i++)
		started = !pipe2(pipes[i], O_CLOEXEC | O_NONBLOCK);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	canary_counts = started && with_canary && canaries_start();
	started = started && !(errno = pthread_create(&thread, NULL, listen_to_pipes, NULL));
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

/* A note is one atomic write. If the pipe is full, the thread is about to wake anyway. */
void watch_send(const struct note *note)
{
	if (write(pipes[NOTES][1], note, sizeof(*note)) < 0 && errno != EAGAIN)
		note_failure("task", "write to the watch");
}

/* With the lock held. Slurm ends every step with SIGKILL, which by then means nothing. */
void watch_step_ended(void)
{
	canary_counts = false;
	user_can_read = true; /* After a failed launch, the lines at least reach slurmd's log. */
}

void watch_stop(void)
{
	if (write(pipes[STOP][1], "s", 1) < 0)
		pthread_cancel(thread);
	pthread_join(thread, NULL);
	release();
}
