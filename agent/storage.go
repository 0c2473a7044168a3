package agent

import (
	"context"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"keelson/agent/plugins"
	"keelson/internal/podspec"
	"keelson/volumes"
	"keelson/volumes/csi"
)

type storageParts struct {
	pluginHandlers map[string]plugins.Handler
}

// handlePlugins gives a handler the plugins of one type. It must be called before the agent runs.
func (a *Agent) handlePlugins(kind string, handler plugins.Handler) {
	if a.pluginHandlers == nil {
		a.pluginHandlers = map[string]plugins.Handler{}
	}
	a.pluginHandlers[kind] = handler
}

// wireStorage follows wireDevices, whose plugins share its registry.
func (a *Agent) wireStorage() error {
	mounts := volumes.New(a.cfg.RootDir, a.objects, a.node.Current, a.pods.pool)
	if a.pods.machine.Spec.Host.SELinux {
		mounts.WithSELinux()
	}
	mounts.OnEvent(func(pod *v1.Pod, kind, reason, message string) {
		a.events.Event(podspec.Reference(pod, ""), kind, reason, message)
	})
	mounts.WithImages(a.findVolumeImage)
	a.volumes, a.pods.machine.Volumes = mounts, mounts
	if a.client != nil {
		options := csi.Options{
			NodeName: a.cfg.NodeName, Objects: a.objects, Node: a.node,
			Nodes: a.client.Nodes(), CSINodes: a.client.CSINodes(), Events: a.events, Metrics: a.metrics,
		}
		if a.pods.machine.Spec.Host.SELinux {
			options.FileContext = csi.FileContext("/etc/selinux")
		}
		drivers := mounts.WithCSI(options)
		a.handlePlugins(registration.CSIPlugin, drivers)
		a.parts = append(a.parts, func(ctx context.Context) error { return drivers.Run(ctx, a.pods.pool.Settled()) })
	}
	a.parts = append(a.parts, mounts.Run, func(ctx context.Context) error {
		return plugins.New(filepath.Join(a.cfg.RootDir, "plugins_registry"), a.pluginHandlers).Run(ctx)
	})
	return a.metrics.Register(mounts)
}

// findVolumeImage pulls only an image that has been collected since the pod's worker pulled it.
func (a *Agent) findVolumeImage(ctx context.Context, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error) {
	var handler string
	if class := pod.Spec.RuntimeClassName; class != nil && *class != "" {
		var err error
		if handler, err = a.pods.machine.Cluster.RuntimeHandler(ctx, *class); err != nil {
			return nil, err
		}
	}
	sandbox := &rt.PodSandboxConfig{
		Metadata: &rt.PodSandboxMetadata{Namespace: pod.Namespace, Name: pod.Name, Uid: string(pod.UID)}, Labels: pod.Labels, Annotations: pod.Annotations,
	}
	wanted := &v1.Container{Image: source.Reference, ImagePullPolicy: source.PullPolicy}
	if source.PullPolicy == v1.PullAlways {
		wanted.ImagePullPolicy = v1.PullIfNotPresent
	}
	image, pulled, err := a.images.Ensure(ctx, pod, wanted, podspec.Reference(pod, ""), sandbox, handler)
	if err != nil {
		return nil, err
	}
	if pulled {
		a.node.ImagesChanged()
	}
	return &rt.ImageSpec{Image: image.GetId(), UserSpecifiedImage: source.Reference, RuntimeHandler: handler, Annotations: pod.Annotations}, nil
}
