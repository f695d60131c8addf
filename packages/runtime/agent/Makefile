# Static, because the image that it runs in may have no C library at all.
BUILD ?= ../build
AGENT_FLAGS := -O2 -std=gnu2x -D_GNU_SOURCE -Wall -Wextra $(WERROR) -static -s -pthread -fno-strict-aliasing \
  -ffunction-sections -fdata-sections -Wl,--gc-sections

$(BUILD)/varve-agent: $(wildcard *.c *.h) Makefile
	@mkdir -p $(BUILD)
	@$(CC) $(AGENT_FLAGS) -o $@.$$$$ $(sort $(wildcard *.c)) && mv $@.$$$$ $@
