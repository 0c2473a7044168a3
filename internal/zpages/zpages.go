// Package zpages serves the pages by which each half describes itself: /flagz, /statusz and /metrics/slis.
package zpages

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/munnerz/goautoneg"
	"sigs.k8s.io/yaml"

	"keelson/internal/gates"
)

const group = "config.k8s.io"

// Pages are the pages of one half.
type Pages struct {
	// Component is the name of the program that the half stands in for.
	Component string
	Gates     gates.Set
	// Flags must hold no secret.
	Flags map[string]string
	// Paths are the half's other routes for debugging.
	Paths   []string
	Started time.Time
}

// Flagz lists the flags.
func (p Pages) Flagz(w http.ResponseWriter, r *http.Request) {
	if !p.Gates.On("ComponentFlagz") {
		http.NotFound(w, r)
		return
	}
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(p.Flags)) {
		fmt.Fprintf(&text, "%s=%s\n", name, p.Flags[name])
	}
	p.respond(w, r, "Flagz", text.String(), map[string]any{"flags": p.Flags})
}

// Statusz gives the versions, the uptime and the routes for debugging.
func (p Pages) Statusz(w http.ResponseWriter, r *http.Request) {
	if !p.Gates.On("ComponentStatusz") {
		http.NotFound(w, r)
		return
	}
	paths := slices.Clone(p.Paths)
	if p.Gates.On("ComponentFlagz") {
		paths = append(paths, "/flagz")
	}
	slices.Sort(paths)
	started, up := p.Started.UTC().Format(time.RFC3339), time.Since(p.Started).Truncate(time.Second)
	binary, release := strings.TrimPrefix(p.Gates.Current.String(), "v"), p.Gates.Current.Release().String()
	text := fmt.Sprintf("Started: %s\nUp: %s\nGo version: %s\nBinary version: %s\nEmulation version: %s\nPaths: %s\n",
		started, up, runtime.Version(), binary, release, strings.Join(paths, " "))
	p.respond(w, r, "Statusz", text, map[string]any{
		"startTime": started, "uptimeSeconds": int64(up.Seconds()), "goVersion": runtime.Version(),
		"binaryVersion": binary, "emulationVersion": release, "paths": paths,
	})
}

// respond writes the text, or an object of that kind with those fields, as the Accept header prefers.
func (p Pages) respond(w http.ResponseWriter, r *http.Request, kind, text string, fields map[string]any) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	format, version := negotiate(r.Header.Get("Accept"), kind)
	marshal := json.Marshal
	switch format {
	case "":
		http.Error(w, fmt.Sprintf("Accept must allow text/plain, or application/json or application/yaml with ;g=%s;v=v1beta1;as=%s", group, kind), http.StatusNotAcceptable)
		return
	case "text":
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = fmt.Fprintf(w, "%s %s\nThis text is for people, and its form may change.\n\n%s", p.Component, strings.ToLower(kind), text)
		return
	case "yaml":
		marshal = yaml.Marshal
	}
	fields["kind"], fields["apiVersion"], fields["metadata"] = kind, group+"/"+version, map[string]string{"name": p.Component}
	body, err := marshal(fields)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	if version == "v1alpha1" {
		w.Header().Set("Warning", `299 - "v1alpha1 is deprecated: ask for v1beta1"`)
	}
	w.Header().Set("Content-Type", "application/"+format)
	_, _ = w.Write(body)
}

// negotiate returns "text", or "json" or "yaml" with an API version, or nothing. An object must be asked for by its
// group, version and kind, so that no client comes to depend on a default version.
func negotiate(accept, kind string) (format, version string) {
	if strings.TrimSpace(accept) == "" {
		return "text", ""
	}
	for _, choice := range goautoneg.ParseAccept(accept) {
		named := choice.Params["g"] == group && choice.Params["as"] == kind && slices.Contains([]string{"v1beta1", "v1alpha1"}, choice.Params["v"])
		switch media := choice.Type + "/" + choice.SubType; {
		case choice.Q == 0:
		case named && (media == "application/json" || media == "application/yaml"):
			return choice.SubType, choice.Params["v"]
		case media == "text/plain" || media == "text/*" || media == "*/*":
			return "text", ""
		}
	}
	return "", ""
}
