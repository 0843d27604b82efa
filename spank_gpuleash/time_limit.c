/* When the job reaches its time limit, on the clock of now_ms. 0 stands for unknown. */
#include "gpuleash.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <time.h>

#include <slurm/slurm.h>

int64_t time_limit_from(int64_t unix_time)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	if (unix_time <= 0 || unix_time - now.tv_sec > INT32_MAX)
		return 0;
	if (unix_time <= now.tv_sec)
		return now_ms();
	return now_ms() + (unix_time - now.tv_sec) * 1000 - now.tv_nsec / 1000000;
}

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 2, 0)

static int64_t ask_controller(uint32_t job)
{
	typeof(slurm_get_end_time) *get_end_time = dlsym(RTLD_DEFAULT, "slurm_get_end_time");
	time_t end = 0;

	dup2(open("/dev/null", O_WRONLY), STDERR_FILENO); /* Slurm's library logs its errors to the user's. */
	return get_end_time && get_end_time(job, &end) == SLURM_SUCCESS ? end : 0;
}

/* The controller may hang, so a child asks. Call it only once the tasks have gone: until then slurmstepd waits for
 * any child. */
int64_t time_limit_by_controller(uint32_t job, int64_t deadline)
{
	int64_t answer = 0;
	int ends[2];
	pid_t child;

	if (pipe2(ends, O_CLOEXEC))
		return 0;
	if ((child = fork()) == 0) {
		answer = ask_controller(job);
		_exit(write(ends[1], &answer, sizeof(answer)) < 0);
	}
	close(ends[1]);
	if (!wait_readable(ends[0], deadline) || read(ends[0], &answer, sizeof(answer)) != sizeof(answer))
		answer = 0;
	close(ends[0]);
	if (child > 0 && !kill(child, SIGKILL)) /* An unreaped child keeps its pid. */
		waitpid(child, NULL, 0);
	return time_limit_from(answer);
}

#else /* The tasks have SLURM_JOB_END_TIME, so there is no need to ask. */

int64_t time_limit_by_controller(uint32_t job, int64_t deadline)
{
	(void)job, (void)deadline;
	return 0;
}

#endif
