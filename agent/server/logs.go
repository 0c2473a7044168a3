package server

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

func (s *Server) containerLogs(w http.ResponseWriter, r *http.Request) error {
	options, err := parseLogOptions(r.URL.Query(), time.Now())
	if err != nil {
		return err
	}
	pod, err := s.podInPath(r)
	if err != nil {
		return err
	}
	name := r.PathValue("container")
	if c, _ := podspec.Container(pod, name); c == nil {
		return statusErrorf(http.StatusNotFound, "container %q not found in pod %q", name, pod.Name)
	}
	id, err := logContainerID(pod, s.Pods.Containers(pod.UID), name, boolParam(r.URL.Query(), "previous"))
	if err != nil {
		return statusErrorf(http.StatusBadRequest, "%v", err)
	}
	log, err := s.logs.Open(r.Context(), bareID(id))
	if err != nil && cri.IgnoreNotFound(err) == nil && podspec.MayRestartAll(pod) {
		log, err = s.logs.OpenAt(bareID(id), keptLogPath(s.Config.PodLogsDir, pod, name, id))
	}
	if err != nil {
		return statusErrorf(http.StatusBadRequest, "unable to retrieve container logs for %s: %v", id, err)
	}
	defer log.Close()

	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	out := flushWriter{w}
	// Send the headers now, even if the container never writes anything.
	if _, err = out.Write(nil); err == nil {
		err = log.Copy(r.Context(), out, options)
	}
	if err != nil {
		if r.Context().Err() == nil {
			slog.Warn("Cannot send a container's log", "pod", pod.Namespace+"/"+pod.Name, "container", name, "err", err)
		}
		// The status is already sent, so only aborting the response can tell the client that the log is incomplete.
		panic(http.ErrAbortHandler)
	}
	return nil
}

// keptLogPath returns the log of an instance that was removed to restart all containers. The status names that
// instance as the container's current or its previous one.
func keptLogPath(podLogsDir string, pod *v1.Pod, name, id string) string {
	var attempt int32
	if status := plan.ContainerStatus(&pod.Status, name); status != nil {
		if attempt = status.RestartCount; status.ContainerID != id {
			attempt--
		}
	}
	return filepath.Join(spec.PodLogDir(podLogsDir, pod.Namespace, pod.Name, pod.UID), spec.LogPath(name, uint32(max(attempt, 0))))
}

// A flushWriter flushes the response after each write.
type flushWriter struct{ w http.ResponseWriter }

func (f flushWriter) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	return n, errors.Join(err, http.NewResponseController(f.w).Flush())
}

// bareID strips the "<runtime>://" prefix from a container ID, if it has one.
func bareID(id string) string {
	if _, bare, found := strings.Cut(id, "://"); found {
		return bare
	}
	return id
}

// logContainerID returns the ID of the container instance whose log is requested. While a container waits to restart,
// that is its last instance.
func logContainerID(pod *v1.Pod, instances []*cri.Container, name string, previous bool) (string, error) {
	subject := fmt.Sprintf("container %q in pod %q", name, pod.Name)
	all := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
	i := slices.IndexFunc(all, func(s v1.ContainerStatus) bool { return s.Name == name })
	if i < 0 {
		return "", fmt.Errorf("%s is not available", subject)
	}
	// The status shows an instance only once its postStart hook has succeeded, so the runtime may have a newer one.
	if at := slices.IndexFunc(instances, func(instance *cri.Container) bool { return instance.Name == name && !instance.StartedAt.IsZero() }); at >= 0 {
		switch instance := instances[at]; {
		case !previous && instance.RestartCount >= all[i].RestartCount:
			return instance.ID, nil
		case previous && instance.RestartCount > all[i].RestartCount && all[i].ContainerID != "":
			return all[i].ContainerID, nil
		}
	}
	state, last := all[i].State, all[i].LastTerminationState.Terminated
	switch {
	case !previous && state.Running != nil:
		return all[i].ContainerID, nil
	case !previous && state.Terminated != nil && state.Terminated.ContainerID != "":
		return state.Terminated.ContainerID, nil
	case last != nil && last.ContainerID != "":
		return last.ContainerID, nil
	case previous:
		return "", fmt.Errorf("previous terminated %s not found", subject)
	case state.Terminated != nil || last != nil:
		return "", fmt.Errorf("%s is terminated", subject)
	case state.Waiting == nil:
		return "", fmt.Errorf("%s is waiting to start - no logs yet", subject)
	}
	why := state.Waiting.Reason
	switch why {
	case "ErrImagePull":
		why = "image can't be pulled"
	case "ImagePullBackOff":
		why = "trying and failing to pull image"
	}
	return "", fmt.Errorf("%s is waiting to start: %s", subject, why)
}

// parseLogOptions parses the query parameters of PodLogOptions.
func parseLogOptions(query url.Values, now time.Time) (logs.Options, error) {
	options := logs.Options{Follow: boolParam(query, "follow"), Timestamps: boolParam(query, "timestamps")}
	if stream := query.Get("stream"); stream != "" && stream != v1.LogStreamAll {
		return options, statusErrorf(http.StatusBadRequest, "stream: only %s is supported, not %q", v1.LogStreamAll, stream)
	}
	tail := "tailLines"
	if query.Get("tail") != "" {
		tail = "tail" // An older name.
	}
	var err error
	if query.Get("tail") != "all" {
		if options.TailLines, err = intParam(query, tail, 0); err != nil {
			return options, err
		}
	}
	if limit, err := intParam(query, "limitBytes", 1); err != nil {
		return options, err
	} else if limit != nil {
		options.LimitBytes = *limit
	}
	seconds, err := intParam(query, "sinceSeconds", 1)
	since := query.Get("sinceTime")
	switch {
	case err != nil:
		return options, err
	case seconds != nil && since != "":
		return options, statusErrorf(http.StatusUnprocessableEntity, "at most one of sinceTime and sinceSeconds may be given")
	case seconds != nil:
		options.Since = now.Add(-time.Duration(min(*seconds, math.MaxInt32)) * time.Second)
	case since != "":
		if options.Since, err = time.Parse(time.RFC3339, since); err != nil {
			return options, statusErrorf(http.StatusBadRequest, "sinceTime: %q is not an RFC 3339 time", since)
		}
	}
	return options, nil
}

// intParam returns an integer parameter, or nil if it is absent.
func intParam(query url.Values, name string, least int64) (*int64, error) {
	if !query.Has(name) {
		return nil, nil
	}
	n, err := strconv.ParseInt(query.Get(name), 10, 64)
	if err != nil {
		return nil, statusErrorf(http.StatusBadRequest, "%s: %q is not a whole number", name, query.Get(name))
	}
	if n < least {
		return nil, statusErrorf(http.StatusUnprocessableEntity, "%s: must be at least %d", name, least)
	}
	return &n, nil
}

// boolParam parses a boolean as the API server does: any value but "false" and "0" is true.
func boolParam(query url.Values, name string) bool {
	return query.Has(name) && query.Get(name) != "0" && !strings.EqualFold(query.Get(name), "false")
}
