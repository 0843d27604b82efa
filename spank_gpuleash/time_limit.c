/* When the job reaches its time limit, on the clock of now_ms. 0 stands for unknown. */
#include "gpuleash.h"

#include <dlfcn.h>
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

static int64_t ask_controller(void *job)
{
	typeof(slurm_get_end_time) *get_end_time = dlsym(RTLD_DEFAULT, "slurm_get_end_time");
	time_t end = 0;

	dup2(open("/dev/null", O_WRONLY), STDERR_FILENO); /* Slurm's library logs its errors to the user's. */
	return get_end_time && get_end_time(*(uint32_t *)job, &end) == SLURM_SUCCESS ? end : 0;
}

int64_t time_limit_by_controller(uint32_t job, int64_t deadline)
{
	return time_limit_from(ask_in_child(ask_controller, &job, deadline));
}

#else /* The tasks have SLURM_JOB_END_TIME, so there is no need to ask. */

int64_t time_limit_by_controller(uint32_t job, int64_t deadline)
{
	(void)job, (void)deadline;
	return 0;
}

#endif
