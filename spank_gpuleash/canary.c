/* SPANK tells a plugin nothing about signals, so a canary stands among the tasks. linuxproc signals it with them,
 * and it passes on what it can catch.
 *
 * Its death only hints at Slurm's SIGKILL: an admin or the OOM killer may have ended it, and after `scancel JOB.STEP`
 * even the controller calls the step RUNNING. So two more stand beside it. Slurm kills the twin in the same pass,
 * and cannot see the control, whose name has a space. A pattern that matches the first two matches it too. */
#include "gpuleash.h"

#include <poll.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define REPORTS_FD 0
#define HIGHEST_PRIORITY -20

enum { CANARY, TWIN, CONTROL, ROLES };

static const char *const NAMES[ROLES] = {"leash-canary", "leash-twin", "leash-canary c"};
static pid_t pids[ROLES];
static int reports = -1;

static bool is_pending(int signal)
{
	sigset_t pending;

	return !sigpending(&pending) && sigismember(&pending, signal);
}

/* Takes a pending signal, and returns who sent it. */
static pid_t take(int signal)
{
	siginfo_t info = {0};
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, signal);
	sigtimedwait(&only, &info, &(struct timespec){0, 0});
	return info.si_pid;
}

/* Slurm's SIGTERM reaches only slurmstepd's descendants, and comes just after a SIGCONT. slurmstepd is an orphan
 * itself, so its parent has the step's. Once the SIGTERM has come there are new ones, and the list says nothing. */
static void list_orphans(pid_t stepd, char *orphans)
{
	pid_t adopter = parent_of(stepd);
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/task/%d/children", adopter, adopter);
	if (read_text(path, orphans, ORPHANS_SIZE) > ORPHANS_SIZE - 32 || is_pending(SIGTERM))
		orphans[0] = '\0';
}

static void send_report(const struct report *report)
{
	if (write(REPORTS_FD, report, offsetof(struct report, orphans) + strlen(report->orphans)) < 0)
		_exit(0);
}

/* It is reported once before it is taken, as every signal is, and again with the orphans if Slurm sent it. */
static void report_sigcont(pid_t stepd)
{
	struct report report = {SIGCONT, now_ms(), ""};

	send_report(&report);
	if (take(SIGCONT) != stepd)
		return;
	list_orphans(stepd, report.orphans);
	send_report(&report);
}

/* A signal stays pending until it is reported, so `canary_unreported` shows it however long this waits for a CPU. */
static void report_signals(pid_t stepd, const sigset_t *all)
{
	struct pollfd arrival = {.fd = signalfd(-1, all, 0), .events = POLLIN};
	sigset_t pending;

	while (arrival.fd >= 0 && (poll(&arrival, 1, -1) > 0 || errno == EINTR) && !sigpending(&pending)) {
		if (sigismember(&pending, SIGCONT))
			report_sigcont(stepd);
		for (int signal = 1; signal < NSIG; signal++) {
			if (signal != SIGCONT && sigismember(&pending, signal) == 1) {
				send_report(&(struct report){signal, now_ms(), ""});
				take(signal);
			}
		}
	}
}

static void run_as(int role, pid_t stepd, int fd)
{
	sigset_t all;

	sigfillset(&all);
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != stepd || dup2(fd, REPORTS_FD) < 0)
		_exit(0);
	close_fds_from(role == CANARY ? REPORTS_FD + 1 : 0);
	prctl(PR_SET_NAME, NAMES[role]); /* linuxproc skips the name slurmstepd. */
	if (role == CANARY) {
		setpriority(PRIO_PROCESS, 0, HIGHEST_PRIORITY); /* It has about a millisecond to list the orphans. */
		report_signals(stepd, &all);
	}
	for (;;)
		sigwaitinfo(&all, NULL);
}

/* Call it with all signals blocked. */
bool canaries_start(void)
{
	pid_t stepd = getpid();
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return false;
	for (int role = 0; role < ROLES; role++) {
		if ((pids[role] = fork_unseen()) == 0)
			run_as(role, stepd, ends[1]);
	}
	close(ends[1]);
	reports = ends[0];
	fcntl(reports, F_SETFL, O_NONBLOCK);
	return pids[CANARY] > 0;
}

/* Each read gives a `struct report` without its last NUL, and end-of-file once the canary is dead. */
int canary_fd(void)
{
	return reports;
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

/* The signals that the canary has been sent and may not have reported yet. Bit N - 1 stands for signal N. */
uint64_t canary_unreported(void)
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
	if (reports >= 0)
		close(reports);
	reports = -1;
}
