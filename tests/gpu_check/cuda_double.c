/* A libcuda.so.1 that pins a stand-in GPU, and tells the NVML double of it. The environment steers it:
 *
 *   cuInit=100     that call, or any other, gives this error. -1 hangs, and -2 crashes.
 *   MPS=1          the GPU is shared through MPS.
 *   FORK=frees     the memory does not pass to a forked child. With FORK=closes, nor does any device file.
 *   SIGNS=thread   how a context shows: thread (the default), mapping, inherited-mapping or none.
 *   MAPS_MEMORY=1  a forked child keeps the memory through a mapping too.
 *   NO_UVM=1       it never opens nvidia-uvm.
 *   BLAME_FORKS=1  NVML lists a forked child.
 *   STALL=1        NVML blocks once the memory is taken.
 *   KNOB=slow0=5   set this knob of the NVML double once the memory is taken.
 */
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define GPUS 4
#define TOTAL_MIB 81920
#define CONTEXT_MIB 300
#define ADDRESS 0x7f1200000000ULL /* It does not fit in 32 bits. */

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };

static int control = -1, uvm = -1, gpu = -1, minor, lock = -1;
static void *current, *inherited;
static size_t allocated;

static int steered(const char *call)
{
	int code = getenv(call) ? atoi(getenv(call)) : SUCCESS;

	if (code == -1)
		close(creat("hanging", 0644));
	while (code == -1)
		pause();
	if (code == -2)
		__builtin_trap();
	return code || control >= 0 || !strcmp(call, "cuInit") ? code : NOT_INITIALIZED;
}

#define ENTER() \
	for (int code = steered(__func__); code;) \
		return code

static void tell_nvml(const char *knob, int which, long value)
{
	char path[64];
	FILE *file;

	snprintf(path, sizeof(path), which < 0 ? "/run/nvml/%s" : "/run/nvml/%s%d", knob, which);
	if (!(file = fopen(path, "w")))
		abort();
	fprintf(file, "%ld", value);
	fclose(file);
}

static int open_gpu(void)
{
	char path[32];

	snprintf(path, sizeof(path), "/dev/nvidia%d", minor);
	return open(path, O_RDWR | O_CLOEXEC);
}

static void in_forked_child(void)
{
	const char *mode = getenv("FORK");

	if (getenv("BLAME_FORKS"))
		tell_nvml("blames", minor, getpid());
	if (mode)
		close(lock);
	if (mode && !strcmp(mode, "closes")) {
		close(control), close(uvm), close(gpu);
		munmap(inherited, 4096);
	}
}

int cuGetErrorName(int code, const char **name)
{
	*name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
	return *name ? SUCCESS : INVALID_VALUE;
}

int cuInit(unsigned flags)
{
	ENTER();
	control = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
	uvm = getenv("NO_UVM") ? -1 : open("/dev/nvidia-uvm", O_RDWR);
	pthread_atfork(NULL, NULL, in_forked_child);
	return flags ? INVALID_VALUE : SUCCESS;
}

int cuDriverGetVersion(int *version)
{
	*version = 12040;
	return SUCCESS;
}

int cuDeviceGetCount(int *count)
{
	ENTER();
	*count = GPUS;
	return SUCCESS;
}

/* A device is its minor. Beyond the first, CUDA's order is neither the minors' nor NVML's. */
int cuDeviceGet(int *device, int ordinal)
{
	ENTER();
	if (ordinal < 0 || ordinal >= GPUS)
		return INVALID_DEVICE;
	*device = (int[]){0, 3, 1, 2}[ordinal];
	return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device)
{
	ENTER();
	snprintf(name, size, "Stand-in %d", device);
	return SUCCESS;
}

int cuDeviceGetUuid(char *uuid, int device)
{
	ENTER();
	memset(uuid, 0, 15);
	uuid[15] = device;
	return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
	ENTER();
	*value = !!getenv("MPS");
	return attribute == 133 && device < GPUS ? SUCCESS : INVALID_VALUE;
}

static void *handle_events(void *named)
{
	prctl(PR_SET_NAME, "cuda-EvtHandlr");
	sem_post(named);
	for (;;)
		pause();
	return NULL;
}

static void show_context(const char *sign)
{
	static sem_t named;
	pthread_t thread;
	void *mapping;

	if (!strcmp(sign, "thread") && !sem_init(&named, 0, 0) && !pthread_create(&thread, NULL, handle_events, &named))
		sem_wait(&named);
	if (!strstr(sign, "mapping"))
		return;
	if ((mapping = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, uvm, 0)) == MAP_FAILED)
		abort();
	if (!strcmp(sign, "mapping"))
		madvise(mapping, 4096, MADV_DONTFORK);
}

/* Of the stand-ins, only nvidia0 can be mapped. */
int cuDevicePrimaryCtxRetain(void **context, int device)
{
	ENTER();
	minor = device;
	gpu = open_gpu();
	inherited = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, gpu, 0);
	madvise(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, gpu, 0), 4096, MADV_DONTFORK);
	show_context(getenv("SIGNS") ?: "thread");
	*context = &gpu;
	return SUCCESS;
}

int cuCtxSetCurrent(void *context)
{
	ENTER();
	current = context;
	return current == &gpu ? SUCCESS : INVALID_CONTEXT;
}

int cuMemAlloc_v2(unsigned long long *address, size_t size)
{
	char knob[32];
	long value;

	ENTER();
	if (current != &gpu)
		return INVALID_CONTEXT;
	if (size >> 20 > TOTAL_MIB)
		return OUT_OF_MEMORY;
	flock(lock = open_gpu(), LOCK_SH);
	if (getenv("MAPS_MEMORY") && mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, lock, 0) == MAP_FAILED)
		abort();
	tell_nvml("held", minor, (size >> 20) + CONTEXT_MIB);
	tell_nvml("blames", minor, getpid());
	if (getenv("KNOB") && sscanf(getenv("KNOB"), "%31[^=]=%ld", knob, &value) == 2)
		tell_nvml(knob, -1, value);
	if (getenv("STALL"))
		mkfifo("/run/nvml/memory_error0", 0644); /* Opening it blocks. */
	allocated = size;
	*address = ADDRESS;
	return SUCCESS;
}

int cuMemsetD8_v2(unsigned long long address, unsigned char value, size_t size)
{
	ENTER();
	(void)value;
	return address == ADDRESS && size == allocated ? SUCCESS : INVALID_VALUE;
}

int cuCtxSynchronize(void)
{
	ENTER();
	return current == &gpu ? SUCCESS : INVALID_CONTEXT;
}
