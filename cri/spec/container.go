package spec

import (
	"errors"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Container returns the config of one container instance. The caller reports an error as CreateContainerConfigError.
func Container(node Node, p Pod, in Instance) (*rt.ContainerConfig, error) {
	c := in.Container
	if c.Lifecycle != nil && c.Lifecycle.StopSignal != nil {
		return nil, errors.New("lifecycle.stopSignal needs the ContainerStopSignals feature, which Keelson lacks")
	}
	security, err := containerSecurity(node, p, in)
	if err != nil {
		return nil, err
	}
	mounts, err := containerMounts(node, p, in)
	if err != nil {
		return nil, err
	}
	command, args, err := expandCommand(c, EnvMap(in.Env))
	if err != nil {
		return nil, err
	}
	labels := podLabels(p.Pod)
	labels[LabelContainerName] = c.Name
	return &rt.ContainerConfig{
		Metadata:    &rt.ContainerMetadata{Name: c.Name, Attempt: in.Attempt},
		Image:       &rt.ImageSpec{Image: in.Image.GetId(), UserSpecifiedImage: c.Image},
		Command:     command,
		Args:        args,
		WorkingDir:  c.WorkingDir,
		Envs:        in.Env,
		Mounts:      mounts,
		Devices:     in.Devices,
		Labels:      labels,
		Annotations: containerAnnotations(p.Pod, c, in.Attempt),
		LogPath:     LogPath(c.Name, in.Attempt),
		Stdin:       c.Stdin,
		StdinOnce:   c.StdinOnce,
		Tty:         c.TTY,
		Linux:       &rt.LinuxContainerConfig{Resources: Resources(node, p.Pod, c), SecurityContext: security},
	}, nil
}
