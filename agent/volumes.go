package agent

import (
	"context"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/podcert"
	"keelson/cri/images"
	"keelson/internal/podspec"
	"keelson/internal/selinux"
	"keelson/volumes"
	"keelson/volumes/csi"
)

func (b *builder) volumes(puller *images.Puller, c *cluster, hasSELinux bool) *volumes.Volumes {
	options := volumes.Options{
		RootDir: b.cfg.RootDir, Objects: b.objects, Node: b.node.Current, Workers: b.pool, SELinux: hasSELinux, Gates: b.cfg.Gates,
		FindImage: func(ctx context.Context, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error) {
			return b.findVolumeImage(ctx, puller, c, pod, source)
		},
		Event: func(pod *v1.Pod, kind, reason, message string) {
			b.events.Event(podspec.Reference(pod, ""), kind, reason, message)
		},
	}
	if b.client != nil {
		options.Certificates = b.podCertificates()
		options.CSI = &csi.Options{
			NodeName: b.cfg.NodeName, Objects: b.objects, Node: b.node,
			Nodes: b.client.Nodes(), CSINodes: b.client.CSINodes(), Events: b.events, Metrics: b.metrics, Gates: b.cfg.Gates,
		}
		if hasSELinux {
			options.CSI.FileContext = selinux.FileContext("/etc/selinux")
		}
	}
	v := volumes.New(options)
	b.metrics.MustRegister(v)
	b.run(v.Run)
	if drivers := v.CSI(); drivers != nil {
		b.run(func(ctx context.Context) error { return drivers.Run(ctx, b.pool.Synced()) })
	}
	return v
}

func (b *builder) podCertificates() *podcert.Store {
	store := podcert.New(podcert.Options{
		API: b.client, ServiceAccount: b.objects.ServiceAccount, Node: b.node.Current, Changed: b.pool.Refresh,
		Warn: func(pod *v1.Pod, reason, message string) {
			b.events.Event(podspec.Reference(pod, ""), v1.EventTypeWarning, reason, message)
		},
	})
	b.metrics.MustRegister(store)
	b.run(store.Run)
	return store
}

// findVolumeImage pulls only an image that has been collected since the pod's worker pulled it.
func (b *builder) findVolumeImage(ctx context.Context, puller *images.Puller, c *cluster, pod *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error) {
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
		b.node.ImagesChanged()
	}
	return &rt.ImageSpec{Image: image.GetId(), UserSpecifiedImage: source.Reference, RuntimeHandler: handler, Annotations: pod.Annotations}, nil
}
