package server

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/cri/logs"
	"keelson/internal/podspec"
)

func (s *Server) containerLogs(w http.ResponseWriter, r *http.Request) error {
	options, err := parseLogOptions(r.URL.Query(), time.Now())
	if err != nil {
		return err
	}
	pod, err := s.namedPod(r)
	if err != nil {
		return err
	}
	name := r.PathValue("container")
	if c, _ := podspec.Container(pod, name); c == nil {
		return refuse(http.StatusNotFound, "container %q not found in pod %q", name, pod.Name)
	}
	id, err := loggedContainer(pod, s.pods.Containers(pod.UID), name, switchedOn(r.URL.Query(), "previous"))
	if err != nil {
		return refuse(http.StatusBadRequest, "%v", err)
	}
	log, err := s.logs.Open(r.Context(), bareID(id))
	if err != nil {
		return refuse(http.StatusBadRequest, "unable to retrieve container logs for %s: %v", id, err)
	}
	defer log.Close()

	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	out := flushing{w}
	// The client gets its headers now, even if the container never prints.
	if _, err = out.Write(nil); err == nil {
		err = log.Copy(r.Context(), out, options)
	}
	if err != nil {
		if r.Context().Err() == nil {
			slog.Warn("Cannot send a container's log", "pod", pod.Namespace+"/"+pod.Name, "container", name, "err", err)
		}
		// Breaking the stream is the only way left to say that it is not the whole log.
		panic(http.ErrAbortHandler)
	}
	return nil
}

// flushing sends each write at once.
type flushing struct{ w http.ResponseWriter }

func (f flushing) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	return n, errors.Join(err, http.NewResponseController(f.w).Flush())
}

// bareID strips the runtime's name from a container's ID, if it has one.
func bareID(id string) string {
	if _, bare, found := strings.Cut(id, "://"); found {
		return bare
	}
	return id
}

// loggedContainer returns the ID of the run of a container whose log a user
// means. While a container waits to restart, that is its last run.
func loggedContainer(pod *v1.Pod, held []*cri.Container, name string, previous bool) (string, error) {
	subject := fmt.Sprintf("container %q in pod %q", name, pod.Name)
	all := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
	i := slices.IndexFunc(all, func(s v1.ContainerStatus) bool { return s.Name == name })
	if i < 0 {
		return "", fmt.Errorf("%s is not available", subject)
	}
	// The status shows a run only once its postStart hook has succeeded.
	if at := slices.IndexFunc(held, func(run *cri.Container) bool { return run.Name == name && !run.StartedAt.IsZero() }); at >= 0 {
		switch run := held[at]; {
		case !previous && run.RestartCount >= all[i].RestartCount:
			return run.ID, nil
		case previous && run.RestartCount > all[i].RestartCount && all[i].ContainerID != "":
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

// parseLogOptions reads a PodLogOptions in its form as a query.
func parseLogOptions(query url.Values, now time.Time) (logs.Options, error) {
	options := logs.Options{Follow: switchedOn(query, "follow"), Timestamps: switchedOn(query, "timestamps")}
	if stream := query.Get("stream"); stream != "" && stream != v1.LogStreamAll {
		return options, refuse(http.StatusBadRequest, "stream: only %s is supported, not %q", v1.LogStreamAll, stream)
	}
	tail := "tailLines"
	if query.Get("tail") != "" {
		tail = "tail" // An older name.
	}
	var err error
	if query.Get("tail") != "all" {
		if options.TailLines, err = number(query, tail, 0); err != nil {
			return options, err
		}
	}
	if limit, err := number(query, "limitBytes", 1); err != nil {
		return options, err
	} else if limit != nil {
		options.LimitBytes = *limit
	}
	seconds, err := number(query, "sinceSeconds", 1)
	since := query.Get("sinceTime")
	switch {
	case err != nil:
		return options, err
	case seconds != nil && since != "":
		return options, refuse(http.StatusUnprocessableEntity, "at most one of sinceTime and sinceSeconds may be given")
	case seconds != nil:
		options.Since = now.Add(-time.Duration(min(*seconds, math.MaxInt32)) * time.Second)
	case since != "":
		if options.Since, err = time.Parse(time.RFC3339, since); err != nil {
			return options, refuse(http.StatusBadRequest, "sinceTime: %q is not an RFC 3339 time", since)
		}
	}
	return options, nil
}

// number returns a parameter's value, or nil if it is absent.
func number(query url.Values, name string, least int64) (*int64, error) {
	if !query.Has(name) {
		return nil, nil
	}
	n, err := strconv.ParseInt(query.Get(name), 10, 64)
	if err != nil {
		return nil, refuse(http.StatusBadRequest, "%s: %q is not a whole number", name, query.Get(name))
	}
	if n < least {
		return nil, refuse(http.StatusUnprocessableEntity, "%s: must be at least %d", name, least)
	}
	return &n, nil
}

// switchedOn reads a boolean as the API does: any value but "false" and "0" is true.
func switchedOn(query url.Values, name string) bool {
	return query.Has(name) && query.Get(name) != "0" && !strings.EqualFold(query.Get(name), "false")
}
