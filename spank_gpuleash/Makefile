# Builds the shim against the Slurm headers on this machine. `gpuleash install` needs no make: it runs the
# compiler itself, with the same flags file. The tests add CFLAGS=-Werror.
OUT ?= spank_gpuleash.so

$(OUT): $(wildcard *.c) gpuleash.h exports.map flags
	$(CC) $(CPPFLAGS) $(CFLAGS) $(shell cat flags) -o $@ $(filter %.c,$^) $(LDFLAGS) -ldl

.PHONY: clean
clean:
	rm -f $(OUT)
