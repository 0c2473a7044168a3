package server

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// checkpoint asks the runtime to save a running container's memory and files in an archive on the node.
func (s *Server) checkpoint(w http.ResponseWriter, r *http.Request) error {
	pod, err := s.podInPath(r)
	if err != nil {
		return err
	}
	name := r.PathValue("container")
	if c, _ := podspec.Container(pod, name); c == nil {
		return statusErrorf(http.StatusNotFound, "container %s does not exist", name)
	}
	var seconds uint64
	if given := r.URL.Query()["timeout"]; len(given) > 0 {
		if seconds, err = strconv.ParseUint(given[len(given)-1], 10, 31); err != nil {
			return statusErrorf(http.StatusBadRequest, "cannot parse value of timeout parameter: want a whole number of seconds")
		}
	}
	dir := filepath.Join(s.Config.RootDir, "checkpoints")
	request := &rt.CheckpointContainerRequest{
		Location: filepath.Join(dir, fmt.Sprintf("checkpoint-%s_%s-%s-%s.tar", pod.Name, pod.Namespace, name, time.Now().Format(time.RFC3339))),
		Timeout:  int64(seconds),
	}
	ctx := r.Context()
	if seconds > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(seconds)*time.Second)
		defer cancel()
	}
	if request.ContainerId, err = s.containerInPath(r, pod); err == nil {
		// Only root may read the folder: an archive holds all of the container's memory.
		err = os.MkdirAll(dir, 0o700)
	}
	if err == nil {
		_, err = s.Runtime.CheckpointContainer(ctx, request)
	}
	if err != nil {
		return fmt.Errorf("checkpointing of %s/%s/%s failed (%w)", pod.Namespace, pod.Name, name, err)
	}
	return writeJSON(w, map[string][]string{"items": {request.Location}})
}
