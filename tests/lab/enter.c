/* enter INIT UID CTTY COMMAND...: run a command in the node whose PID 1 is INIT, as UID, in a session of its own.
 *
 * It does the work of `nsenter setsid env --default-signal`. Starting those three took a tenth of the tests' CPU time.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void join(const char *init, const char *namespace)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%s/ns/%s", init, namespace);
	if (setns(open(path, O_RDONLY | O_CLOEXEC), 0))
		err(125, "cannot join %s", path);
}

int main(int count, char **arguments)
{
	const char *namespaces[] = {"ipc", "uts", "net", "pid", "mnt", NULL}; /* After mnt, /proc is the node's. */
	int uid, status;
	pid_t child;

	if (count < 5)
		errx(125, "usage: enter INIT UID CTTY COMMAND...");
	for (const char **namespace = namespaces; *namespace; namespace++)
		join(arguments[1], *namespace);
	for (int number = 1; number < NSIG; number++)
		signal(number, SIG_DFL);
	if ((child = fork()) == 0) {
		uid = atoi(arguments[2]);
		if (setgroups(0, NULL) || setgid(uid) || setuid(uid) || setsid() < 0)
			err(125, "cannot start a session of uid %d", uid);
		if (atoi(arguments[3]) && ioctl(STDIN_FILENO, TIOCSCTTY, 1))
			err(125, "cannot take the terminal");
		execvp(arguments[4], arguments + 4);
		err(127, "%s", arguments[4]);
	}
	if (child < 0 || waitpid(child, &status, 0) < 0)
		err(125, "cannot run %s", arguments[4]);
	if (WIFSIGNALED(status))
		raise(WTERMSIG(status));
	return WEXITSTATUS(status);
}
