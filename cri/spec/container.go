package spec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/expand"
)

// Container returns the config of one container instance. The caller reports an error as CreateContainerConfigError.
func Container(node Node, p Pod, in Instance) (*rt.ContainerConfig, error) {
	c := in.Container
	if c.Lifecycle != nil && c.Lifecycle.StopSignal != nil {
		return nil, errors.New("lifecycle.stopSignal needs the ContainerStopSignals feature, which Keelson lacks")
	}
	security, securityErr := containerSecurity(node, p, in)
	mounts, mountsErr := containerMounts(node, p, in)
	command, args, commandErr := expandCommand(c, EnvMap(in.Env))
	if err := cmp.Or(securityErr, mountsErr, commandErr); err != nil {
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

// maxText bounds an environment, and a command line, after expansion. Linux
// starts no program with more, so building it would only cost memory.
const maxText = 6 << 20

func expandCommand(c *v1.Container, env map[string]string) (command, args []string, err error) {
	words, fits := expand.Words(slices.Concat(c.Command, c.Args), env, maxText)
	if !fits {
		return nil, nil, fmt.Errorf("command and args expand to more than %d MiB", maxText>>20)
	}
	n := len(c.Command)
	return words[:n:n], words[n:], nil
}
