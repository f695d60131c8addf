import { expect, test } from "vitest";
import { eventually, sh } from "../../../../test/support/guests.ts";
import { conditionOf, isTrue, timestamp } from "../../src/control/conditions.ts";
import { CLAIM, POOL, SANDBOX } from "../../src/kinds.ts";
import { blueprint, type World } from "../support/world.ts";

const SOURCES = `
apiVersion: v1
kind: Secret
metadata: { name: keys }
stringData: { token: "s3cret $(NOT_EXPANDED)" }
---
apiVersion: v1
kind: ConfigMap
metadata: { name: settings }
data: { COLOUR: green, app.conf: "port = 8080" }
`;

const podManifest = (image: string): string => `
apiVersion: agents.x-k8s.io/v1beta1
kind: Sandbox
metadata: { name: app }
spec:
  podTemplate:
    spec:
      imagePullSecrets: [{ name: pull }]
      securityContext: { runAsUser: 1234, runAsGroup: 99, runAsNonRoot: true, fsGroup: 99 }
      containers:
        - name: main
          image: ${image}
          args:
            - echo "$(WHO) $$(busybox id -u):$$(busybox id -g) $PWD" >/scratch/report; exec busybox httpd -f -p 8080 -h /scratch
          workingDir: /srv/app
          resources:
            limits: { cpu: 500m, memory: 192Mi }
          ports: [{ name: web, containerPort: 8080 }]
          readinessProbe:
            httpGet: { path: /report, port: web }
            periodSeconds: 1
            timeoutSeconds: 30
            failureThreshold: 1
          envFrom: [{ prefix: APP_, configMapRef: { name: settings } }]
          env:
            - { name: TOKEN, valueFrom: { secretKeyRef: { name: keys, key: token } } }
            - { name: NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: WHO, value: $(APP_COLOUR)-$(NAME) }
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
            - { name: keys, mountPath: /etc/keys }
            - { name: settings, mountPath: /etc/app/main.conf, subPath: app.conf }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: keys, secret: { secretName: keys, defaultMode: 0400 } }
        - { name: settings, configMap: { name: settings } }
`;

export function sandboxTests(world: World): void {
  test("a pod template gives its image, command, environment, files, user, size and probe", async () => {
    const space = await world.space();
    await space.apply(`---\n${world.registry.pullSecret}\n---${podManifest(world.registry.image)}`);
    await space.reaches(SANDBOX, "app", "CreateContainerConfigError", '"settings" was not found');
    expect(await space.machines()).toEqual([]);
    await space.apply(SOURCES);
    const guest = await space.connect("app");
    expect(await guest.files.read("/scratch/report")).toBe("green-app 1234:99 /srv/app\n");
    const seen = await sh(
      guest,
      'echo "$FROM_IMAGE $TOKEN $PWD"; busybox cat /etc/keys/token; busybox cat /etc/app/main.conf',
    );
    expect(seen).toBe("yes s3cret $(NOT_EXPANDED) /srv/app\ns3cret $(NOT_EXPANDED)port = 8080");
    expect(await guest.getInfo()).toMatchObject({ cpuCount: 1, memoryMB: 192 });

    await guest.files.remove("/scratch/report");
    await space.reaches(SANDBOX, "app", "DependenciesNotReady", "probes");
    await guest.files.write("/scratch/report", "back");
    await space.reaches(SANDBOX, "app");
    expect(JSON.stringify(await space.get(SANDBOX, "app")) + world.controller.log).not.toMatch(/s3cret|sesame/);
  });

  test("a private image runs its own command, becomes one template, and is no other namespace's", async () => {
    const [space, other] = [await world.space(), await world.space()];
    const spec = blueprint({ image: world.registry.image }, { imagePullSecrets: [{ name: "pull" }] });
    await space.apply(world.registry.pullSecret);
    await Promise.all(["a", "b"].map((name) => space.create(SANDBOX, name, spec)));
    const [guest] = await Promise.all([space.connect("a"), space.connect("b")]);
    await eventually(async () => expect(await guest.files.read("/tmp/started")).toBe("from the image\n"));
    const templates: { team: string }[] = await world.server.get("/varve/templates");
    expect(templates.filter(({ team }) => team === space.name)).toHaveLength(1);

    await other.create(SANDBOX, "a", spec);
    await other.create(SANDBOX, "local", blueprint({ image: "oci:/etc" }));
    await space.create(
      SANDBOX,
      "root",
      blueprint({ image: world.registry.image, securityContext: { runAsNonRoot: true } }),
    );
    await other.reaches(SANDBOX, "a", "ErrImagePull");
    await other.reaches(SANDBOX, "local", "ErrImagePull");
    await space.reaches(SANDBOX, "root", "CreateContainerConfigError", "runAsNonRoot");
  });

  test("a command's exit follows the restart policy, and a failed liveness probe ends it", async () => {
    const space = await world.space();
    const failing = {
      command: ["sh", "-c", "echo out of luck; exit 3"],
      terminationMessagePolicy: "FallbackToLogsOnError",
    };
    const livenessProbe = {
      exec: { command: ["sh", "-c", "! rm /tmp/sick"] },
      periodSeconds: 1,
      timeoutSeconds: 30,
      failureThreshold: 1,
    };
    await space.create(SANDBOX, "once", blueprint(failing, { restartPolicy: "Never" }));
    await space.create(SANDBOX, "typo", blueprint({ command: ["no-such-program"] }));
    await space.create(SANDBOX, "watched", blueprint({ command: ["sleep", "infinity"], livenessProbe }));

    const once = await space.reaches(SANDBOX, "once", "PodFailed", "exited with 3. out of luck");
    expect(conditionOf(once, "Finished")).toMatchObject({ status: "True", reason: "PodFailed" });
    expect((await world.server.get(`/sandboxes/${once.status?.sandboxID}`)).state).toBe("paused");
    const typo = await space.reaches(SANDBOX, "typo", "DependenciesNotReady", "CrashLoopBackOff");
    expect(typo.status?.container?.lastExit).toMatchObject({
      code: 128,
      message: expect.stringContaining("no-such-program"),
    });

    await sh(await space.connect("watched"), "touch /tmp/sick");
    const restarted = { restartCount: 1, ready: true, lastExit: { code: 143, message: "The liveness probe failed." } };
    await eventually(async () =>
      expect((await space.get(SANDBOX, "watched"))?.status?.container).toMatchObject(restarted),
    );
  });

  test("a lost machine is replaced and finds its volume, which ends with the Sandbox", async () => {
    const space = await world.space();
    const container = {
      command: ["sh", "-c", "trap 'echo told >/data/end; exit' TERM; touch /tmp/up; while sleep 0.2; do :; done"],
      volumeMounts: [{ name: "data", mountPath: "/data" }],
    };
    const volumeClaimTemplates = [
      { metadata: { name: "data" }, spec: { resources: { requests: { storage: "128Mi" } } } },
    ];
    await space.create(SANDBOX, "box", {
      ...blueprint(container, { securityContext: { fsGroup: 1000 } }),
      volumeClaimTemplates,
    });
    const first = await space.connect("box");
    await sh(first, "echo kept >/data/note");
    await first.kill();
    await eventually(async () => expect((await space.get(SANDBOX, "box"))?.status?.attempt).toBe(1));
    const second = await space.connect("box");
    expect(await sh(second, "until test -e /tmp/up; do sleep 0.1; done; cat /data/note")).toBe("kept");
    expect(await space.kubectl("events", "--types=Warning")).toContain(`${first.sandboxId} was killed or lost`);

    await space.patch(SANDBOX, "box", { spec: { shutdownTime: timestamp(Date.now() + 1000) } });
    expect((await space.reaches(SANDBOX, "box", "SandboxExpired")).status?.sandboxID).toBeUndefined();
    expect(await space.machines()).toEqual([]);
    await space.patch(SANDBOX, "box", { spec: { shutdownTime: null } });
    expect(await sh(await space.connect("box"), "cat /data/end")).toBe("told");
    await expect(space.patch(SANDBOX, "box", { spec: { volumeClaimTemplates: null } })).rejects.toThrow(
      "cannot change",
    );

    await space.patch(SANDBOX, "box", { spec: { shutdownTime: timestamp(), shutdownPolicy: "Delete" } });
    await space.gone(SANDBOX, "box");
    const volumes: { team: string }[] = await world.server.get("/volumes");
    expect(volumes.filter(({ team }) => team === space.name)).toEqual([]);
  });

  test("the Sandbox's mode wins over an SDK's pause, deadline and resume", async () => {
    const space = await world.space("default");
    await space.create(SANDBOX, "box", { ...blueprint(), operatingMode: "Suspended" });
    expect(isTrue(await space.reaches(SANDBOX, "box", "SandboxSuspended"), "Suspended")).toBe(true);
    expect(await space.machines()).toEqual([]);
    await space.patch(SANDBOX, "box", { spec: { operatingMode: "Running" } });
    const guest = await space.connect("box");
    const machine = async () => (await space.machines())[0];
    expect((await machine()).team).toBe("kube_default");

    await guest.setTimeout(600_000);
    await eventually(async () => expect(Date.parse((await machine()).endAt)).toBeGreaterThan(Date.now() + 86_400_000));
    await guest.pause();
    await eventually(async () => expect((await machine()).state).toBe("running"));
    await space.patch(SANDBOX, "box", { spec: { operatingMode: "Suspended" } });
    await eventually(async () => expect((await machine()).state).toBe("paused"));
    await guest.connect();
    await eventually(async () => expect((await machine()).state).toBe("paused"));
  });

  test("bad resources are rejected or say why, hold up no other, and go with their namespace", async () => {
    const space = await world.space();
    await expect(space.create(SANDBOX, "x", { ...blueprint(), operatingMode: "Asleep" })).rejects.toThrow(
      "spec.operatingMode",
    );
    await expect(space.create(SANDBOX, "x", blueprint({ image: undefined }))).rejects.toThrow("containers[0].image");
    await expect(space.create(POOL, "x", { replicas: -1, sandboxTemplateRef: { name: "x" } })).rejects.toThrow(
      "spec.replicas",
    );
    await expect(space.create(CLAIM, "x", {})).rejects.toThrow("spec.warmPoolRef");

    await space.create(SANDBOX, "host", blueprint({}, { hostNetwork: true }));
    await space.create(SANDBOX, "huge", blueprint({ resources: { limits: { memory: "100Ti" } } }));
    await space.create(SANDBOX, "unknown", blueprint({ image: "varve://nothing" }));
    await space.pool("gpu", 3, blueprint({ resources: { limits: { "nvidia.com/gpu": 1 } } }));
    await space.create(CLAIM, "gpu", { warmPoolRef: { name: "gpu" } });
    await space.create(SANDBOX, "good", blueprint());
    await space.reaches(SANDBOX, "host", "UnsupportedField", "spec.podTemplate.spec.hostNetwork");
    await space.reaches(SANDBOX, "huge", "InvalidSpec", "resources");
    await space.reaches(SANDBOX, "unknown", "ErrImagePull", "varve://nothing");
    await space.reaches(POOL, "gpu", "UnsupportedField", "nvidia.com/gpu");
    await space.reaches(CLAIM, "gpu", "UnsupportedField", "nvidia.com/gpu");
    await space.reaches(SANDBOX, "good");
    expect(await space.machines()).toHaveLength(1);

    await space.patch(SANDBOX, "host", { spec: { podTemplate: { spec: { hostNetwork: null } } } });
    await space.reaches(SANDBOX, "host");
    await space.kubectl("delete", "namespace", space.name, "--wait=false");
    await eventually(async () => expect([await space.list(SANDBOX), await space.machines()]).toEqual([[], []]));
  });
}
