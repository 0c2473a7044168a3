package logs

import (
	"os"

	v1 "k8s.io/api/core/v1"
)

// HasLink reports whether containersDir has the link that Link makes.
func HasLink(containersDir string, pod *v1.Pod, containerName, containerID string) bool {
	link, err := linkPath(containersDir, pod.Namespace, pod.Name, containerName, containerID)
	if err == nil {
		_, err = os.Lstat(link)
	}
	return err == nil
}
