/* A libnvidia-ml.so.1 for the real Python binding to load. Files under /run/nvml steer it: see nvml.py. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define GPUS (sizeof(minors) / sizeof(*minors))
#define MOST_CONTEXTS 256
#define PAST_ALL_PIDS (1L << 24)
#define MIB (1ULL << 20)
#define INSTANCE 0x100 /* In a handle: the MIG instance of that GPU. */

static const int minors[] = {MINORS};

enum { SUCCESS, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, VERSION_MISMATCH = 25 };

struct memory {
	unsigned version;
	unsigned long long total, reserved, free, used;
};

struct process {
	unsigned pid;
	unsigned long long memory;
	unsigned gpu_instance, compute_instance;
};

struct contexts {
	unsigned count, pids[MOST_CONTEXTS];
	unsigned long long memory;
};

static long knob(const char *name, long handle, long otherwise)
{
	char path[64];
	FILE *file;
	long value;

	snprintf(path, sizeof(path), handle ? "/run/nvml/%s%ld" : "/run/nvml/%s", name, (handle & 0xff) - 1);
	if (!(file = fopen(path, "r")))
		return otherwise;
	if (fscanf(file, "%ld", &value) != 1)
		value = otherwise;
	fclose(file);
	return value;
}

/* Whoever takes memory locks the byte at twice its pid. The kernel names one lock at a time, in any order. */
static void find_contexts(int fd, off_t from, off_t to, struct contexts *found)
{
	struct flock lock = {.l_type = F_WRLCK, .l_start = from, .l_len = to - from};

	if (from >= to || fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK)
		return;
	find_contexts(fd, from, lock.l_start, found);
	if (found->count < MOST_CONTEXTS)
		found->pids[found->count++] = lock.l_start / 2;
	find_contexts(fd, lock.l_start + 1, to, found);
}

/* To try the flock is to hold it for an instant, so those who try it take turns by a lock on byte 0. */
static int is_flocked(int fd)
{
	struct flock turn = {.l_type = F_WRLCK, .l_len = 1};
	int flocked;

	fcntl(fd, F_OFD_SETLKW, &turn);
	flocked = flock(fd, LOCK_EX | LOCK_NB) != 0;
	flock(fd, LOCK_UN);
	return flocked;
}

static struct contexts contexts_on(long handle)
{
	struct contexts found = {0};
	char path[32];
	int fd;

	snprintf(path, sizeof(path), "/dev/nvidia%ld", (handle & 0xff) - 1);
	if ((fd = open(path, O_RDWR | O_CLOEXEC)) < 0)
		return found;
	find_contexts(fd, 1, PAST_ALL_PIDS, &found);
	if (found.count || is_flocked(fd))
		found.memory = (found.count ?: 1) * knob("held", handle, 4096) * MIB;
	close(fd);
	return found;
}

static void maybe_hang(const char *name)
{
	while (knob(name, 0, 0))
		usleep(100000);
}

int nvmlInitWithFlags(unsigned flags)
{
	(void)flags;
	open("/dev/nvidiactl", O_RDWR); /* The real one is a holder too. */
	if (knob("opens_uvm", 0, 0))
		open("/dev/nvidia-uvm", O_RDWR);
	maybe_hang("hang");
	usleep(knob("init_ms", 0, 0) * 1000);
	if (knob("crash", 0, 0))
		__builtin_trap();
	return knob("error", 0, SUCCESS);
}

int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int code) { return code ? "an error of the double" : "Success"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "0.0-double") < 0; }

int nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = GPUS;
	return SUCCESS;
}

/* A handle is the minor plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle)
{
	*handle = minors[index] + 1;
	return knob("error", *handle, SUCCESS);
}

int nvmlDeviceGetMinorNumber(long handle, unsigned *minor)
{
	*minor = handle - 1;
	return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size)
{
	return snprintf(text, size, "GPU-00000000-0000-0000-0000-%012ld", handle - 1) < 0;
}

int nvmlDeviceGetName(long handle, char *text, unsigned size)
{
	return snprintf(text, size, knob("other_model", handle, 0) ? "Another stand-in" : "Stand-in") < 0;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending)
{
	*current = *pending = knob("mig", handle, 0);
	return *current ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count)
{
	*count = knob("mig", handle, 0) ? 7 : 0;
	return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned slot, long *instance)
{
	*instance = handle | INSTANCE;
	return slot == 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetNumaNodeId(long handle, unsigned *node)
{
	*node = 1;
	return knob("numa", handle, 0) ? SUCCESS : NOT_SUPPORTED;
}

static int is_mig_parent(long handle) { return knob("mig", handle, 0) && !(handle & INSTANCE); }

/* There is no first version of this call here, so a caller that uses it fails. */
int nvmlDeviceGetMemoryInfo_v2(long handle, struct memory *memory)
{
	static long readings[GPUS + 1];
	unsigned long long used = contexts_on(handle).memory;

	if (memory->version != 0x02000028)
		return VERSION_MISMATCH;
	if (is_mig_parent(handle))
		return NO_PERMISSION;
	if (!used) {
		maybe_hang("hang_when_free");
		if (readings[handle & 0xff]++ < knob("slow", handle, 0))
			used = knob("held", handle, 4096) * MIB;
	}
	memory->total = 81920 * MIB;
	memory->reserved = 900 * MIB;
	memory->used = used + (8 + knob("stuck", handle, 0)) * MIB;
	memory->free = memory->total - memory->reserved - memory->used;
	return knob("memory_error", handle, SUCCESS);
}

static int is_running(unsigned pid)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%u/exe", pid);
	return !access(path, F_OK);
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *list)
{
	unsigned room = *count, blamed = knob("blames", handle, 0);
	struct contexts found = contexts_on(handle);

	if (is_mig_parent(handle))
		return NO_PERMISSION;
	if (knob("list_error", handle, 0))
		return knob("list_error", handle, 0);
	for (unsigned i = 0; knob("host_pids", 0, 0) && i < found.count; i++)
		found.pids[i] += PAST_ALL_PIDS;
	if (blamed) {
		found.count = 1;
		found.pids[0] = blamed;
	}
	if (knob("forgets_the_dead", 0, 0) && found.count && !is_running(found.pids[0]))
		found.count = 0;
	if ((*count = found.memory ? found.count : 0) > room)
		return INSUFFICIENT_SIZE;
	for (unsigned i = 0; i < *count; i++)
		list[i] = (struct process){found.pids[i], knob("sizeless", 0, 0) ? ~0ULL : found.memory / *count, ~0U, ~0U};
	return SUCCESS;
}

/* The list of MPS clients is missing, as on an old driver. */
int nvmlDeviceGetGraphicsRunningProcesses_v3(long handle, unsigned *count, struct process *list)
{
	(void)handle, (void)list;
	*count = 0;
	return SUCCESS;
}
