/* Starts the prolog or epilog script outside slurmstepd's tree and the job's cgroups, where scancel's signals do not reach it. */
#include "gpuleash.h"

#include <inttypes.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define DONE_FD 3

static void become_hook(char *const argv[], char *const environment[], int lines, int done)
{
	struct sigaction standard = {.sa_handler = SIG_DFL};
	sigset_t none;
	int null;

	/* Out of the way first: any of them may sit on a number that is about to be replaced. */
	null = fcntl(open("/dev/null", O_RDWR), F_DUPFD, DONE_FD + 1);
	lines = lines < 0 ? null : fcntl(lines, F_DUPFD, DONE_FD + 1);
	done = fcntl(done, F_DUPFD, DONE_FD + 1);
	if (dup2(null, STDIN_FILENO) < 0 || dup2(lines, STDOUT_FILENO) < 0 || dup2(null, STDERR_FILENO) < 0 ||
	    dup2(done, DONE_FD) < 0)
		return;
	close_fds_from(DONE_FD + 1);
	if (chdir("/") || setsid() < 0) /* slurmstepd works in the user's directory. */
		return;
	give_up_oom_shield();
	for (int signal = 1; signal < NSIG; signal++)
		sigaction(signal, &standard, NULL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL); /* 22.05 hands on SIGTERM and SIGALRM blocked. */
	execve(argv[0], argv, environment);
}

/* Returns an fd that reads end-of-file once nobody need wait for the hook, or -1. `lines` becomes its stdout. */
int hook_start(const char *script, const char *hook, const struct step *step, const char *tasks, int wait_ms,
	       int lines)
{
	char context[64], job[32], node[160], facts[128], failed[MOST_FAILURES * 6 + 32], conf[PATH_MAX + 16];
	const char *slurm_conf = getenv("SLURM_CONF"); /* slurmstepd's own, from slurmd. The job's is elsewhere. */
	char *const argv[] = {(char *)script, NULL};
	char *const environment[] = {context, job, node, facts, failed, slurm_conf ? conf : NULL, NULL};
	int done[2];
	pid_t child;

	snprintf(context, sizeof(context), "SLURM_SCRIPT_CONTEXT=gpuleash:%s", hook);
	snprintf(job, sizeof(job), "SLURM_JOB_ID=%u", step->job);
	snprintf(node, sizeof(node), "SLURMD_NODENAME=%s", step->node);
	/* A step keeps its shim across an upgrade or a rollback of the hooks, so each word has to keep its place. */
	snprintf(facts, sizeof(facts), "GPULEASH_STEP=%" PRIu64 " -1 0 %" PRId64 " %d", step->id, now_ms(), wait_ms);
	snprintf(failed, sizeof(failed), "GPULEASH_TASKS=%s", tasks);
	snprintf(conf, sizeof(conf), "SLURM_CONF=%s", slurm_conf ? slurm_conf : "");
	if (pipe2(done, O_CLOEXEC)) {
		note_failure(hook, "make a pipe");
		return -1;
	}
	if ((child = fork_unseen()) == 0) {
		/* slurmstepd takes the user's ids at times. */
		if (syscall(SYS_setresuid, 0, 0, 0) || syscall(SYS_setresgid, 0, 0, 0))
			_exit(0);
		leave_job_cgroups();
		if (fork_unseen() == 0)
			become_hook(argv, environment, lines, done[1]);
		_exit(0);
	}
	if (child < 0)
		note_failure(hook, "fork");
	close(done[1]);
	while (child > 0 && waitpid(child, NULL, __WCLONE) < 0 && errno == EINTR)
		continue;
	return done[0];
}

/* Returns whether `fd` had something to read, or reached its end, by the deadline. */
bool wait_readable(int fd, int64_t deadline)
{
	struct pollfd end = {.fd = fd, .events = POLLIN};
	int64_t left;

	while ((left = deadline - now_ms()) > 0 && poll(&end, 1, left) < 0 && errno == EINTR)
		continue;
	return end.revents != 0;
}

void hook_wait(int done, int64_t deadline)
{
	if (done < 0)
		return;
	wait_readable(done, deadline);
	close(done);
}
