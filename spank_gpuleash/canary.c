/* SPANK tells a plugin nothing about signals, so a canary stands among the tasks. linuxproc signals it with them. It
 * blocks every signal, so /proc shows each that it has been sent as pending.
 *
 * Its death only hints at Slurm's SIGKILL: an admin or the OOM killer may have ended it, and after `scancel JOB.STEP`
 * even the controller calls the step RUNNING. So two more stand beside it. Slurm kills the twin in the same pass,
 * and cannot see the control, whose name has a space. A pattern that matches the first two matches it too. */
#include "gpuleash.h"

#include <sys/prctl.h>
#include <sys/wait.h>

enum { CANARY, TWIN, CONTROL, ROLES };

static const char *const NAMES[ROLES] = {"leash-canary", "leash-twin", "leash-canary c"};
static pid_t pids[ROLES];
static int lifeline = -1;

static void run_as(int role, pid_t stepd, int fd)
{
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != stepd || dup2(fd, 0) < 0)
		_exit(0);
	close_fds_from(role == CANARY ? 1 : 0);
	prctl(PR_SET_NAME, NAMES[role]); /* linuxproc skips the name slurmstepd. */
	leave_job_cgroups();
	for (;;)
		pause();
}

/* Call it with all signals blocked. */
bool canaries_start(void)
{
	pid_t stepd = getpid();
	int ends[2];

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
		return false;
	for (int role = 0; role < ROLES; role++) {
		if ((pids[role] = fork_unseen()) == 0)
			run_as(role, stepd, ends[1]);
	}
	close(ends[1]);
	lifeline = ends[0];
	return pids[CANARY] > 0;
}

/* It reads end-of-file once the canary is dead. */
int canary_fd(void)
{
	return lifeline;
}

/* In `pending`, bit N - 1 stands for signal N. A zombie keeps those that it had. */
static bool read_status(int role, char *state, unsigned long long *pending)
{
	char path[32], text[4096], *state_line, *pending_line;

	snprintf(path, sizeof(path), "/proc/%d/status", pids[role]);
	read_text(path, text, sizeof(text));
	if (!(state_line = strstr(text, "\nState:\t")) || !(pending_line = strstr(text, "\nShdPnd:")))
		return false;
	*state = state_line[8];
	*pending = strtoull(pending_line + 8, NULL, 16);
	return true;
}

/* The signals other than SIGKILL that the canary has been sent. Bit N - 1 stands for signal N. */
uint64_t canary_signals(void)
{
	unsigned long long pending;
	char state;

	return read_status(CANARY, &state, &pending) ? pending & ~(1ULL << (SIGKILL - 1)) : 0;
}

/* One with SIGKILL pending may not have had the CPU to die yet. */
static bool is_killed(int role)
{
	unsigned long long pending;
	char state;

	return !read_status(role, &state, &pending) || state == 'Z' || pending & 1ULL << (SIGKILL - 1);
}

bool canaries_saw_slurm(void)
{
	return pids[TWIN] > 0 && pids[CONTROL] > 0 && is_killed(TWIN) && !is_killed(CONTROL);
}

void canaries_stop(void)
{
	for (int role = 0; role < ROLES; role++) {
		if (pids[role] > 0)
			kill(pids[role], SIGKILL); /* An unreaped child keeps its pid. */
	}
	for (int role = 0; role < ROLES; role++) {
		while (pids[role] > 0 && waitpid(pids[role], NULL, __WCLONE) < 0 && errno == EINTR)
			continue;
		pids[role] = 0;
	}
	if (lifeline >= 0)
		close(lifeline);
	lifeline = -1;
}
