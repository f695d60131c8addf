# Builds the binding to libext2fs. The output is renamed into place, because running processes have the old one mapped.
NODE_API := $(shell node -p "require('node-api-headers').include_dir")
CFLAGS ?= -O2 -g
override CFLAGS += -std=gnu11 -fPIC -fvisibility=hidden -Wall -Wextra $(WERROR) -D_GNU_SOURCE -DNAPI_VERSION=9

build/ext4.node: $(wildcard c/*.c c/*.h) Makefile
	@$(CC) $(CFLAGS) -E -include ext2fs/ext2fs.h -x c /dev/null >/dev/null 2>&1 || { \
	  echo "@varve/oci-lazy needs a C compiler and the headers of libext2fs 1.46 or later." >&2; \
	  echo "On Debian or Ubuntu: apt-get install gcc make libext2fs-dev" >&2; exit 1; }
	@mkdir -p build
	@$(CC) $(CFLAGS) -isystem "$(NODE_API)" -shared -o $@.$$$$ c/*.c $(LDFLAGS) -lext2fs -lcom_err && mv $@.$$$$ $@
