/* Small facts from /proc and from slurmstepd, and the process calls that are safe inside slurmstepd. */
#include "gpuleash.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>

int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Reads a small file in one call, and ends the text with NUL. */
ssize_t read_text(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK), error;
	ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);

	error = errno;
	if (fd >= 0)
		close(fd);
	text[length < 0 ? 0 : length] = '\0';
	errno = error;
	return length;
}

/* The 22nd field of /proc/PID/stat, or 0 for a process that is gone or a zombie. */
unsigned long long start_time_of(pid_t pid)
{
	char path[32], text[1024], *field;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	if (read_text(path, text, sizeof(text)) <= 0 || !(field = strrchr(text, ')')) || !strncmp(field, ") Z", 3))
		return 0;
	for (int number = 2; field && number < 22; number++)
		field = strchr(field + 1, ' ');
	return field ? strtoull(field, NULL, 10) : 0;
}

/* Pids and times mean something only within one boot and one PID namespace. */
bool describe_space(char *space, size_t size)
{
	char boot[37];
	struct stat namespace;

	if (read_text("/proc/sys/kernel/random/boot_id", boot, sizeof(boot)) <= 0 || stat("/proc/self/ns/pid", &namespace))
		return false;
	snprintf(space, size, "%s/%llu", boot, (unsigned long long)namespace.st_ino);
	return true;
}

/* SPANK has no item for the node's name, and the job's environment is the user's. slurmstepd already listens
 * on SPOOL/NODE_JOB.STEP. */
void find_step_socket(struct step *step)
{
	char suffix[32];

	snprintf(suffix, sizeof(suffix), "_%u.%u", step->job, step->number);
	for (int fd = 0; fd < 256; fd++) {
		struct sockaddr_un address = {0};
		socklen_t length = sizeof(address) - 1;
		char *name, *end;

		if (getsockname(fd, (struct sockaddr *)&address, &length) || address.sun_family != AF_UNIX ||
		    !(name = strrchr(address.sun_path, '/')) || !(end = strrchr(name, '_')) ||
		    strncmp(end, suffix, strlen(suffix)))
			continue;
		snprintf(step->socket, sizeof(step->socket), "%s", address.sun_path);
		snprintf(step->node, sizeof(step->node), "%.*s", (int)(end - name - 1), name + 1);
		return;
	}
}

void close_fds_from(int first)
{
	struct rlimit files = {.rlim_cur = 1024};

#ifdef SYS_close_range
	if (!syscall(SYS_close_range, first, ~0U, 0))
		return;
#endif
	getrlimit(RLIMIT_NOFILE, &files);
	for (rlim_t fd = first; fd < files.rlim_cur && fd < 65536; fd++)
		close(fd);
}

/* A fork that sends no SIGCHLD, so slurmstepd's wait3 never sees the child: wait for it with __WCLONE. It
 * skips the C library's fork handlers too, so the child may call nothing that allocates or takes a lock. */
pid_t fork_unseen(void)
{
	return syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
}
