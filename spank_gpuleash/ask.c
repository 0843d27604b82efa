/* Questions for a server that may hang: a child asks, and is given up on at a deadline. */
#include "gpuleash.h"

#include <sys/wait.h>

/* Returns what `ask` does, or 0 if that is late. Call it only while the step has no tasks: slurmstepd waits for
 * any child while it has. */
int64_t ask_in_child(int64_t (*ask)(void *question), void *question, int64_t deadline)
{
	int64_t answer = 0;
	int ends[2];
	pid_t child;

	if (pipe2(ends, O_CLOEXEC))
		return 0;
	if ((child = fork()) == 0) {
		answer = ask(question);
		_exit(write(ends[1], &answer, sizeof(answer)) < 0);
	}
	close(ends[1]);
	if (!wait_readable(ends[0], deadline) || read(ends[0], &answer, sizeof(answer)) != sizeof(answer))
		answer = 0;
	close(ends[0]);
	if (child > 0 && !kill(child, SIGKILL)) /* An unreaped child keeps its pid. */
		waitpid(child, NULL, 0);
	return answer;
}
