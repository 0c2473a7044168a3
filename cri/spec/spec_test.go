package spec

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"
)

// podFrom makes pod shop/web from the YAML of its spec.
func podFrom(t *testing.T, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", Namespace: "shop", UID: "u1"}}
	if err := yaml.UnmarshalStrict([]byte(spec), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return pod
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want one with %q", err, want)
	}
}

func firstContainer(t *testing.T, node Node, p Pod, in Instance) *rt.ContainerConfig {
	t.Helper()
	in.Container = &p.Pod.Spec.Containers[0]
	config, err := Container(node, p, in)
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func TestHashIsStocks(t *testing.T) {
	same(t, Hash(&v1.Container{Name: "test_container", Image: "foo/image:v1", Args: []string{"ignored"}}), "8e45cbd0")
}

func TestSandbox(t *testing.T) {
	pod := podFrom(t, `
hostIPC: true
shareProcessNamespace: true
overhead: {cpu: 100m, memory: 1Mi}
securityContext:
  runAsUser: 7
  fsGroup: 1
  supplementalGroups: [3]
  supplementalGroupsPolicy: Strict
  seccompProfile: {type: Unconfined}
  sysctls: [{name: net/ipv4/conf/eth0.1/rp_filter, value: "1"}, {name: net.ipv4.conf.eth0/2.rp_filter, value: "0"}]
initContainers: [{name: i, ports: [{containerPort: 1}], securityContext: {privileged: true}}]
containers:
- name: a
  ports: [{containerPort: 53, protocol: UDP, hostPort: 5353}, {containerPort: 80, protocol: TCP}, {containerPort: 80, protocol: TCP}]
  resources: {requests: {cpu: 500m}, limits: {cpu: 1, memory: 2Mi}}`)
	pod.Labels = map[string]string{"app": "web", LabelPodUID: "forged"}
	got, err := Sandbox(Node{PodLogsDir: "/logs", CPUCFSQuota: true}, Pod{Pod: pod, Hostname: "web", CgroupParent: "/pod", Attempt: 2, VolumeGroups: []int64{2}})
	if err != nil {
		t.Fatal(err)
	}
	same(t, got, &rt.PodSandboxConfig{
		Metadata:     &rt.PodSandboxMetadata{Name: "web", Namespace: "shop", Uid: "u1", Attempt: 2},
		Hostname:     "web",
		LogDirectory: "/logs/shop_web_u1",
		Labels:       map[string]string{"app": "web", LabelPodName: "web", LabelPodNamespace: "shop", LabelPodUID: "u1"},
		PortMappings: []*rt.PortMapping{{Protocol: rt.Protocol_UDP, ContainerPort: 53, HostPort: 5353}, {ContainerPort: 80}},
		Linux: &rt.LinuxPodSandboxConfig{
			CgroupParent: "/pod",
			Sysctls:      map[string]string{"net.ipv4.conf.eth0/1.rp_filter": "1", "net.ipv4.conf.eth0/2.rp_filter": "0"},
			Overhead:     &rt.LinuxContainerResources{CpuShares: 102, CpuQuota: 10000, CpuPeriod: 100000, MemoryLimitInBytes: 1 << 20},
			Resources:    &rt.LinuxContainerResources{CpuShares: 512, CpuQuota: 100000, CpuPeriod: 100000, MemoryLimitInBytes: 2 << 20},
			SecurityContext: &rt.LinuxSandboxSecurityContext{
				NamespaceOptions:         &rt.NamespaceOption{Ipc: rt.NamespaceMode_NODE, Pid: rt.NamespaceMode_POD},
				RunAsUser:                &rt.Int64Value{Value: 7},
				SupplementalGroups:       []int64{1, 2, 3},
				SupplementalGroupsPolicy: rt.SupplementalGroupsPolicy_Strict,
				Privileged:               true,
				Seccomp:                  &rt.SecurityProfile{ProfileType: rt.SecurityProfile_RuntimeDefault},
			},
		},
	})
}

func TestHostNetworkKeepsTheNodesName(t *testing.T) {
	got, err := Sandbox(Node{}, Pod{Pod: podFrom(t, `hostNetwork: true`), Hostname: "web"})
	if err != nil {
		t.Fatal(err)
	}
	same(t, got.Hostname, "")
	same(t, got.Linux.SecurityContext.NamespaceOptions.Network, rt.NamespaceMode_NODE)
}

func TestContainerRecordsEnoughToBeStoppedWithoutItsSpec(t *testing.T) {
	pod := podFrom(t, `
terminationGracePeriodSeconds: 45
containers:
- {name: a, image: img, command: [echo], args: [$(X)], terminationMessagePath: /end, terminationMessagePolicy: File,
   ports: [{name: http, containerPort: 80}], lifecycle: {preStop: {httpGet: {port: http}}}}`)
	c := &pod.Spec.Containers[0]
	got := firstContainer(t, Node{}, Pod{Pod: pod}, Instance{Attempt: 3, Image: &rt.Image{Id: "sha256:1"}, Env: []*rt.KeyValue{{Key: "X", Value: []byte("y")}}})
	same(t, ReadAnnotations(got.Annotations), Recorded{Hash(c), 3, "/end", "File", c.Lifecycle.PreStop, c.Ports, new(int64(45))})
	same(t, got.Image, &rt.ImageSpec{Image: "sha256:1", UserSpecifiedImage: "img"})
	same(t, [][]string{got.Command, got.Args, {got.LogPath, got.Labels[LabelContainerName]}}, [][]string{{"echo"}, {"y"}, {"a/3.log", "a"}})
	same(t, ReadAnnotations(map[string]string{annotationPorts: "[{", annotationRestartCount: "x"}), Recorded{})
}

func TestContainerSecurityOverridesThePods(t *testing.T) {
	pod := podFrom(t, `
securityContext: {runAsUser: 1, runAsGroup: 2, fsGroup: 3, seLinuxOptions: {level: s0}, seccompProfile: {type: RuntimeDefault}, appArmorProfile: {type: Unconfined}}
containers:
- name: a
  securityContext:
    {runAsUser: 9, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, procMount: Unmasked,
     capabilities: {add: [NET_ADMIN], drop: [ALL]}, seccompProfile: {type: Localhost, localhostProfile: p/a.json}}`)
	pod.Annotations = map[string]string{appArmorAnnotation + "a": "localhost/strict"}
	got := firstContainer(t, Node{RootDir: "/k"}, Pod{Pod: pod}, Instance{Image: &rt.Image{Username: "app"}, TargetID: "c1"})
	same(t, got.Linux.SecurityContext, &rt.LinuxContainerSecurityContext{
		Capabilities:       &rt.Capability{AddCapabilities: []string{"NET_ADMIN"}, DropCapabilities: []string{"ALL"}},
		NamespaceOptions:   &rt.NamespaceOption{Pid: rt.NamespaceMode_TARGET, TargetId: "c1"},
		SelinuxOptions:     &rt.SELinuxOption{Level: "s0"},
		RunAsUser:          &rt.Int64Value{Value: 9},
		RunAsGroup:         &rt.Int64Value{Value: 2},
		ReadonlyRootfs:     true,
		SupplementalGroups: []int64{3},
		NoNewPrivs:         true,
		Seccomp:            &rt.SecurityProfile{ProfileType: rt.SecurityProfile_Localhost, LocalhostRef: "/k/seccomp/p/a.json"},
		Apparmor:           &rt.SecurityProfile{ProfileType: rt.SecurityProfile_Localhost, LocalhostRef: "strict"},
		ApparmorProfile:    "localhost/strict", //nolint:staticcheck // Still sent.
	})
}

func TestSecurityDefaults(t *testing.T) {
	p := Pod{Pod: podFrom(t, `{hostPID: true, containers: [{name: a}]}`)}
	got := firstContainer(t, Node{Host: Host{ThermalPaths: []string{"/hot"}}}, p, Instance{TargetID: "c1"}).Linux.SecurityContext
	same(t, got.RunAsUser, &rt.Int64Value{})
	same(t, got.Seccomp.ProfileType, rt.SecurityProfile_Unconfined)
	same(t, got.NamespaceOptions, &rt.NamespaceOption{Pid: rt.NamespaceMode_NODE})
	same(t, got.MaskedPaths[11:], []string{"/sys/devices/virtual/powercap", "/hot"})
	same(t, len(got.ReadonlyPaths), 5)

	got = firstContainer(t, Node{SeccompDefault: true}, p, Instance{Image: &rt.Image{Username: "app"}}).Linux.SecurityContext
	same(t, got.Seccomp.ProfileType, rt.SecurityProfile_RuntimeDefault)
	same(t, got.RunAsUser, nil)
	same(t, got.RunAsUsername, "app")
}

func TestRefusals(t *testing.T) {
	const nonRoot = `{securityContext: {runAsNonRoot: true}, containers: [{name: a}]}`
	for _, test := range []struct {
		spec  string
		image *rt.Image
		want  string
	}{
		{nonRoot, &rt.Image{}, `image will run as root (pod: "web_shop(u1)", container: a)`},
		{nonRoot, &rt.Image{Username: "app"}, "non-numeric user (app)"},
		{nonRoot, &rt.Image{Uid: &rt.Int64Value{Value: 1 << 32}}, "invalid user id"},
		{`containers: [{securityContext: {runAsNonRoot: true, runAsUser: 0}}]`, &rt.Image{Uid: &rt.Int64Value{Value: 5}}, "breaks non-root policy"},
		{`containers: [{securityContext: {seccompProfile: {type: Localhost, localhostProfile: ../x}}}]`, nil, "must name a file under"},
		{`containers: [{securityContext: {appArmorProfile: {type: Localhost}}}]`, nil, "localhostProfile must be set"},
		{`containers: [{volumeMounts: [{name: v, readOnly: true, recursiveReadOnly: Enabled}]}]`, nil, "not supported by the runtime"},
		{`containers: [{lifecycle: {stopSignal: SIGINT}}]`, nil, "ContainerStopSignals"},
		{`{hostUsers: false, containers: [{name: a}]}`, nil, "no range of user IDs"},
	} {
		pod := podFrom(t, test.spec)
		_, err := Container(Node{}, Pod{Pod: pod}, Instance{Container: &pod.Spec.Containers[0], Image: test.image})
		fails(t, err, test.want)
	}
	firstContainer(t, Node{}, Pod{Pod: podFrom(t, nonRoot)}, Instance{Image: &rt.Image{Uid: &rt.Int64Value{Value: 5}}})
}

func TestMounts(t *testing.T) {
	pod := podFrom(t, `containers: [{terminationMessagePath: end, volumeMounts: [{name: v, mountPath: /v, readOnly: true, recursiveReadOnly: IfPossible}]}]`)
	volume := &rt.Mount{HostPath: "/vol", ContainerPath: "/v", Readonly: true, RecursiveReadOnly: true, SelinuxRelabel: true}
	in := Instance{Mounts: []*rt.Mount{volume}, HostsFile: "/hosts", TerminationLog: "/log"}

	same(t, firstContainer(t, Node{}, Pod{Pod: pod}, in).Mounts, []*rt.Mount{
		{HostPath: "/vol", ContainerPath: "/v", Readonly: true},
		{HostPath: "/hosts", ContainerPath: "/etc/hosts"},
		{HostPath: "/log", ContainerPath: "/end"},
	})
	if !volume.RecursiveReadOnly {
		t.Error("the caller's mount was changed")
	}

	pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{MountPath: "/etc/hosts"})
	ids := []*rt.IDMapping{{HostId: 65536, Length: 65536}}
	node := Node{Host: Host{SELinux: true}, Handlers: []*rt.RuntimeHandler{{Name: "h", Features: &rt.RuntimeHandlerFeatures{RecursiveReadOnlyMounts: true}}}}
	same(t, firstContainer(t, node, Pod{Pod: pod, Handler: "h", UserNamespace: &rt.UserNamespace{Uids: ids, Gids: ids}}, in).Mounts, []*rt.Mount{
		{HostPath: "/vol", ContainerPath: "/v", Readonly: true, RecursiveReadOnly: true, SelinuxRelabel: true, UidMappings: ids, GidMappings: ids},
		{HostPath: "/log", ContainerPath: "/end", SelinuxRelabel: true, UidMappings: ids, GidMappings: ids},
	})
}

func TestASidecarsHostPortIsMapped(t *testing.T) {
	pod := podFrom(t, `
initContainers:
- {name: init, ports: [{containerPort: 1, hostPort: 1001}]}
- {name: side, restartPolicy: Always, ports: [{containerPort: 2, hostPort: 1002}, {containerPort: 3}]}
containers: [{name: app, ports: [{containerPort: 4, hostPort: 1004}]}]`)
	var mapped []int32
	for _, mapping := range portMappings(pod) {
		mapped = append(mapped, mapping.GetHostPort())
	}
	same(t, mapped, []int32{1004, 1002})
}
