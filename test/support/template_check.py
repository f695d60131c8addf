"""Builds a template with E2B's Python SDK. Its arguments are the image and the context."""

import sys

from e2b import Sandbox, Template

image, context = sys.argv[1:]
template = Template(file_context_path=context).from_image(image).copy("app/*.txt", "/srv/", mode=0o600)
assert not Template.exists("snake")
logs = []
build = Template.build(template, "snake", tags=["default", "v1"], cpu_count=1, memory_mb=256, on_build_logs=logs.append)
assert any("COPY" in entry.message for entry in logs)
assert Template.exists("snake")
assert Template.get_build_status(build).status == "ready"
assert Template.assign_tags("snake:v1", "stable").build_id == build.build_id
Template.remove_tags("snake", "v1")
assert [tag.tag for tag in Template.get_tags(build.template_id)] == ["default", "stable"]
with Sandbox.create("snake:stable") as sandbox:
    print(sandbox.commands.run("busybox stat -c '%n %U %a' /srv/*").stdout)
