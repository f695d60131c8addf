// What the built-in templates install. Their own files are under `apps/` in this package.
import { readdir, readFile } from "node:fs/promises";
import { join, relative } from "node:path";
import { BASE_IMAGE } from "../host/base-image.ts";
import type { DebianImage, ImageFile } from "../host/debian-image.ts";

const FILES = join(import.meta.dirname, "../../apps");

/** A file is executable if it names its interpreter, since npm's archives do not keep modes reliably. */
async function filesOf(source: string, destination: string): Promise<ImageFile[]> {
  const directory = join(FILES, source);
  const entries = await readdir(directory, { recursive: true, withFileTypes: true });
  const paths = entries.filter((entry) => entry.isFile()).map((entry) => join(entry.parentPath, entry.name));
  const files = paths.filter((path) => !path.endsWith(".pyc")).toSorted();
  return Promise.all(
    files.map(async (path) => {
      const content = await readFile(path, "utf8");
      const mode = content.startsWith("#!") ? 0o755 : 0o644;
      return { name: join(destination, relative(directory, path)), mode, content };
    }),
  );
}

/** Debian's Python refuses `pip install` outside a virtual environment, and a sandbox has no system to protect. */
const PIP_SETTINGS = {
  name: "etc/pip.conf",
  mode: 0o644,
  content: "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n",
};

export async function interpreterImage(): Promise<DebianImage> {
  return {
    name: "code-interpreter",
    packages: [
      ...BASE_IMAGE.packages,
      ...["ipython", "jinja2", "matplotlib", "openpyxl", "pandas", "pip", "requests"].map((name) => `python3-${name}`),
      // Matplotlib needs this or SciPy, which would bring a C++ compiler and double the image.
      "python3-munkres",
    ],
    // Makes the list of fonts.
    commands: ["python3 -c 'import matplotlib.font_manager'"],
    files: [...BASE_IMAGE.files, PIP_SETTINGS, ...(await filesOf("interpreter", "opt/varve/interpreter"))],
  };
}

export async function desktopImage(): Promise<DebianImage> {
  const display = ["xvfb", "x11-utils", "x11-xserver-utils", "dbus-x11", "fonts-dejavu-core"];
  const xfce = ["xfce4-session", "xfwm4", "xfdesktop4", "xfce4-panel", "adwaita-icon-theme", "librsvg2-common"];
  const control = ["xdotool", "scrot", "xdg-utils", "libgtk-3-bin", "x11vnc", "novnc", "net-tools"];
  const applications = ["xfce4-terminal", "thunar", "mousepad", "firefox-esr"];
  return {
    name: "desktop",
    packages: [...BASE_IMAGE.packages, ...display, ...xfce, ...control, ...applications],
    // The SDK looks for noVNC there.
    commands: ["cp -RL /usr/share/novnc /opt/noVNC"],
    files: [...BASE_IMAGE.files, ...(await filesOf("desktop", "."))],
  };
}
