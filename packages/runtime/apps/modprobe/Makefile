# Static, because the image that it runs in may have no C library at all.
BUILD ?= ../../build

$(BUILD)/varve-modprobe: modprobe.c Makefile
	@mkdir -p $(BUILD)
	@$(CC) -O2 -std=gnu2x -D_GNU_SOURCE -Wall -Wextra $(WERROR) -static -s -o $@.$$$$ modprobe.c && mv $@.$$$$ $@
