# Builds every c/*.c into one addon. `make BUILD=DIR SANITIZE=1` builds a copy for fuzzing.
# Warnings are errors only with WERROR=-Werror, so that a newer compiler cannot break a user's install.
BUILD ?= build
NODE_API := $(shell node -p "require('node-api-headers').include_dir")
CFLAGS ?= -O2 -g
override CFLAGS += -std=gnu11 -fPIC -fvisibility=hidden -Wall -Wextra $(WERROR) -D_GNU_SOURCE -DNAPI_VERSION=9
ifdef SANITIZE
override CFLAGS += -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
endif
OBJECTS := $(patsubst c/%.c,$(BUILD)/%.o,$(wildcard c/*.c))

.PHONY: all
all: $(BUILD)/varve.node $(BUILD)/varve-keeper

# Outputs are renamed into place, because running processes have the old addon mapped.
# It is never unloaded, because threads free their codec contexts through it after the last worker has let go.
$(BUILD)/varve.node: $(OBJECTS)
	@$(CC) $(CFLAGS) -shared -Wl,-z,nodelete -o $@.$$$$ $^ $(LDFLAGS) -luring -lzstd -llz4 -lpthread && mv $@.$$$$ $@

$(BUILD)/%.o: c/%.c $(wildcard c/*.h) Makefile | libraries
	@mkdir -p $(BUILD)
	@$(CC) $(CFLAGS) -isystem "$(NODE_API)" -c -o $@.$$$$ $< && mv $@.$$$$ $@

$(BUILD)/varve-keeper: c/keeper/keeper.c c/descriptors.h Makefile | libraries
	@mkdir -p $(BUILD)
	@$(CC) $(CFLAGS) -o $@.$$$$ $< $(LDFLAGS) && mv $@.$$$$ $@

.PHONY: libraries
libraries:
	@$(CC) $(CFLAGS) -E -include liburing.h -include zstd.h -include lz4.h -x c /dev/null >/dev/null 2>&1 || { \
	  echo "@varve/native needs a C compiler and the headers of liburing, zstd and lz4." >&2; \
	  echo "On Debian or Ubuntu: apt-get install gcc make liburing-dev libzstd-dev liblz4-dev" >&2; exit 1; }
