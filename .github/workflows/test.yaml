name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
permissions:
  contents: read
concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade suite builds earlier releases
          persist-credentials: false
      # With micromamba, the lab installs Kubernetes from conda-forge and need not compile it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Prepare the kernel for several nodes
        run: |
          sudo modprobe -a overlay br_netfilter
          sudo sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=524288
      # The lab makes its images from Debian 12's programs, so it runs as root in a container of that release.
      # It needs the host's cgroup tree, the loop devices that appear in the host's /dev, and temporary
      # folders that are not on overlayfs, since the nodes keep overlay layers there.
      - name: make test
        run: |
          docker run --name lab --init --privileged --cgroupns=host \
            --volume /dev:/dev --volume /lib/modules:/lib/modules:ro --volume /tmp --volume /var/tmp \
            --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro" \
            --volume "$PWD:/keelson" --workdir /keelson \
            golang:1.26-bookworm sh -ec 'git config --global safe.directory /keelson; make test'
      - name: Collect the logs
        if: ${{ failure() }}
        run: |
          mkdir -p logs
          docker cp lab:/tmp logs/tmp
          docker cp lab:/root/.cache/keelson-lab/results logs/results || true # only the e2e specs write it
      - uses: actions/upload-artifact@v4
        if: ${{ failure() }}
        with:
          name: test-logs
          path: |
            logs/tmp/keelson-*
            logs/results
