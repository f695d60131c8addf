# From the root of the checkout: docker build -f deploy/Dockerfile -t varve .
ARG NODE_IMAGE=node:24-bookworm-slim
ARG RCLONE_IMAGE=rclone/rclone:1.73

FROM ${RCLONE_IMAGE} AS rclone

FROM ${NODE_IMAGE} AS system
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates curl debian-archive-keyring e2fsprogs iproute2 iptables kmod libext2fs2 liblz4-1 liburing2 \
      libzstd1 mmdebstrap nftables qemu-system-x86 tini xz-utils zstd \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
WORKDIR /src
COPY . .
# Set-up also fetches the guest kernel and makes the base image, so that a node starts without Debian's archive.
RUN scripts/setup.sh && mkdir /guest \
    && find .varve -maxdepth 1 -type d \( -name kernel -o -name 'base-*' -o -name 'firecracker*' \) -exec mv -t /guest {} +
# npm's install succeeds even if the addons fail to compile, which the last command does not.
RUN mkdir /tarballs && npm pack --silent --workspaces --pack-destination /tarballs \
    && npm install --prefix /opt/varve --no-audit --no-fund /tarballs/*.tgz \
    && /opt/varve/node_modules/.bin/varve setup --compile-only

FROM system
COPY --from=rclone /usr/local/bin/rclone /usr/local/bin/
COPY --from=build /guest /var/cache/varve
COPY --from=build /opt/varve /opt/varve
COPY deploy/varve-node /usr/local/bin/
RUN ln -s /opt/varve/node_modules/.bin/varve /usr/local/bin/varve && varve --help >/dev/null
EXPOSE 8000
ENTRYPOINT ["tini", "--"]
CMD ["varve-node", "--host", "0.0.0.0"]
