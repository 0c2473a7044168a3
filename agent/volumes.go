package agent

import (
	"context"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/images"
	"keelson/internal/podspec"
	"keelson/volumes"
	"keelson/volumes/csi"
)

func (a *Agent) volumes(puller *images.Puller, c *cluster, selinux bool) *volumes.Volumes {
	options := volumes.Options{
		RootDir: a.cfg.RootDir, Objects: a.objects, Node: a.node.Current, Workers: a.pool, SELinux: selinux,
		FindImage: func(ctx context.Context, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error) {
			return a.findVolumeImage(ctx, puller, c, pod, source)
		},
		Event: func(pod *v1.Pod, kind, reason, message string) {
			a.events.Event(podspec.Reference(pod, ""), kind, reason, message)
		},
	}
	if a.client != nil {
		options.CSI = &csi.Options{
			NodeName: a.cfg.NodeName, Objects: a.objects, Node: a.node,
			Nodes: a.client.Nodes(), CSINodes: a.client.CSINodes(), Events: a.events, Metrics: a.metrics,
		}
		if selinux {
			options.CSI.FileContext = csi.FileContext("/etc/selinux")
		}
	}
	v := volumes.New(options)
	a.metrics.MustRegister(v)
	a.run(v.Run)
	if drivers := v.CSI(); drivers != nil {
		a.run(func(ctx context.Context) error { return drivers.Run(ctx, a.pool.Synced()) })
	}
	return v
}

// findVolumeImage pulls only an image that has been collected since the pod's worker pulled it.
func (a *Agent) findVolumeImage(ctx context.Context, puller *images.Puller, c *cluster, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error) {
	var handler string
	if class := pod.Spec.RuntimeClassName; class != nil && *class != "" {
		var err error
		if handler, err = c.RuntimeHandler(ctx, *class); err != nil {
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
	image, pulled, err := puller.Ensure(ctx, pod, wanted, podspec.Reference(pod, ""), sandbox, handler)
	if err != nil {
		return nil, err
	}
	if pulled {
		a.node.ImagesChanged()
	}
	return &rt.ImageSpec{Image: image.GetId(), UserSpecifiedImage: source.Reference, RuntimeHandler: handler, Annotations: pod.Annotations}, nil
}
