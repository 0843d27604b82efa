/* SPANK tells a plugin nothing about signals, so a canary stands among the tasks. linuxproc signals it with them,
 * and it passes on what it can catch.
 *
 * Its death only hints at Slurm's SIGKILL: an admin or the OOM killer may have ended it, and after `scancel JOB.STEP`
 * even the controller calls the step RUNNING. So two more stand beside it. Slurm kills the twin in the same pass,
 * and cannot see the control, whose name has a space. A pattern that matches the first two matches it too. */
#include "gpuleash.h"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define MOST_TURNS 20

enum { CANARY, TWIN, CONTROL, BIRDS };

static const char *const NAMES[BIRDS] = {"leash-canary", "leash-twin", "leash-canary c"};
static pid_t birds[BIRDS];
static int song = -1;

static void be_bird(int bird, pid_t stepd, int fd)
{
	sigset_t all;

	sigfillset(&all);
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != stepd || dup2(fd, 0) < 0)
		_exit(0);
	close_fds_from(bird == CANARY);
	prctl(PR_SET_NAME, NAMES[bird]); /* linuxproc skips the name slurmstepd. */
	for (;;) {
		int signal = sigwaitinfo(&all, NULL);
		unsigned char byte = signal;

		if (signal > 0 && bird == CANARY && write(0, &byte, 1) < 0)
			continue;
	}
}

/* Call it with all signals blocked. */
bool canaries_start(void)
{
	pid_t stepd = getpid();
	int ends[2];

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
		return false;
	for (int bird = 0; bird < BIRDS; bird++) {
		if ((birds[bird] = fork_unseen()) == 0)
			be_bird(bird, stepd, ends[1]);
	}
	close(ends[1]);
	song = ends[0];
	return birds[CANARY] > 0;
}

/* It reads each signal as a byte, and end-of-file once the canary is dead. */
int canary_fd(void)
{
	return song;
}

static bool is_in_state(int bird, char state, unsigned long long *pending)
{
	char path[32], text[4096], *found;

	snprintf(path, sizeof(path), "/proc/%d/status", birds[bird]);
	read_text(path, text, sizeof(text));
	*pending = (found = strstr(text, "\nShdPnd:")) ? strtoull(found + 8, NULL, 16) : ~0ULL;
	return (found = strstr(text, "\nState:\t")) && found[8] == state;
}

/* Whether a signal has been sent that has not been read from `canary_fd`. */
bool canary_has_more(void)
{
	unsigned long long pending;

	for (int turn = 0; turn < MOST_TURNS && !is_in_state(CANARY, 'S', &pending) && !pending; turn++)
		sched_yield(); /* It has woken this thread, and has yet to go back to sleep. */
	return !is_in_state(CANARY, 'S', &pending) || pending || poll(&(struct pollfd){song, POLLIN, 0}, 1, 0);
}

/* One with SIGKILL pending may not have had the CPU to die yet. */
static bool is_killed(int bird)
{
	unsigned long long pending;

	return is_in_state(bird, 'Z', &pending) || pending & 1ULL << (SIGKILL - 1);
}

bool canaries_saw_slurm(void)
{
	return birds[TWIN] > 0 && birds[CONTROL] > 0 && is_killed(TWIN) && !is_killed(CONTROL);
}

void canaries_stop(void)
{
	for (int bird = 0; bird < BIRDS; bird++) {
		if (birds[bird] > 0)
			kill(birds[bird], SIGKILL); /* An unreaped child keeps its pid. */
	}
	for (int bird = 0; bird < BIRDS; bird++) {
		while (birds[bird] > 0 && waitpid(birds[bird], NULL, __WCLONE) < 0 && errno == EINTR)
			continue;
		birds[bird] = 0;
	}
	if (song >= 0)
		close(song);
	song = -1;
}
