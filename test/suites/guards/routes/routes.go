// Package routes lists every route of every port, with the right that opens it.
// Its test compares the list with the product's source, and needs no cluster.
package routes

import "net/http"

// Keelson's ports. Only API asks who is calling.
const (
	API          = 10250
	Health       = 10248
	ReadOnly     = 10255
	ProxyHealth  = 10256
	ProxyMetrics = 10249
)

// A Route is one request and its outcome.
type Route struct {
	// Path has the wildcards of the product's pattern.
	Method, Path, Query string
	// Subresource of the Node, with Verb, is the right that the API port asks for.
	Verb, Subresource string
	// Status and Text are what a caller who is let in gets.
	Status int
	Text   string
	// Ports serve the route. The others must not.
	Ports []int
}

// All returns the list.
func All() []Route {
	get := func(path, subresource string, ports ...int) Route {
		return Route{Method: http.MethodGet, Path: path, Verb: "get", Subresource: subresource, Status: http.StatusOK, Ports: ports}
	}
	brief := func(r Route) Route {
		r.Query = "seconds=1"
		return r
	}
	// The node says so before it reads the other end from the path.
	unenforced := func(r Route) Route {
		r.Status, r.Text = http.StatusUnprocessableEntity, "enforces no network policies"
		return r
	}
	all := []Route{
		get("/healthz", "healthz", API, Health, ReadOnly, ProxyHealth, ProxyMetrics),
		get("/healthz/ping", "healthz", API, Health, ReadOnly),
		get("/healthz/syncloop", "healthz", API, Health, ReadOnly),
		get("/livez", "proxy", ProxyHealth),
		get("/proxyMode", "proxy", ProxyMetrics),
		get("/pods", "pods", API, ReadOnly),
		get("/pods/{$}", "pods", API, ReadOnly),
		get("/runningpods", "pods", API),
		get("/runningpods/{$}", "pods", API),
		get("/stats/summary", "stats", API, ReadOnly),
		get("/metrics", "metrics", API, ReadOnly, ProxyMetrics),
		get("/metrics/cadvisor", "metrics", API, ReadOnly),
		get("/metrics/probes", "metrics", API, ReadOnly),
		get("/metrics/resource", "metrics", API, ReadOnly),
		get("/metrics/slis", "metrics", API, ReadOnly, ProxyMetrics),
		get("/configz", "configz", API, ProxyMetrics),
		get("/flagz", "configz", API, ProxyMetrics),
		get("/statusz", "statusz", API, ProxyMetrics),
		get("/logs/", "log", API),
		get("/containerLogs/{namespace}/{pod}/{container}", "proxy", API),
		get("/why/node", "proxy", API),
		get("/why/pods", "proxy", API),
		get("/why/pods/{namespace}", "proxy", API),
		get("/why/pods/{namespace}/{name}", "proxy", API),
		unenforced(get("/why/pods/{namespace}/{name}/to/{peerNamespace}/{peer}/{protocol}/{port}", "proxy", API)),
		unenforced(get("/why/pods/{namespace}/{name}/to-address/{address}/{protocol}/{port}", "proxy", API)),
		get("/why/services/{namespace}", "proxy", API),
		get("/why/services/{namespace}/{name}", "proxy", API),
		get("/debug/pprof/", "proxy", API, ProxyMetrics),
		get("/debug/pprof/cmdline", "proxy", API),
		get("/debug/pprof/symbol", "proxy", API),
		brief(get("/debug/pprof/profile", "proxy", API, ProxyMetrics)),
		brief(get("/debug/pprof/trace", "proxy", API, ProxyMetrics)),
		// The lab has no CRIU, so the handler shows itself by refusing the timeout.
		{http.MethodPost, "/checkpoint/{namespace}/{pod}/{container}", "timeout=soon", "create", "checkpoint", http.StatusBadRequest, "timeout", []int{API}},
	}
	for _, pod := range []string{"/{namespace}/{pod}", "/{namespace}/{pod}/{uid}"} {
		all = append(all, Route{http.MethodPost, "/run" + pod + "/{container}", "cmd=echo+ran", "create", "proxy", http.StatusOK, "ran", []int{API}})
		for _, path := range []string{"/exec" + pod + "/{container}", "/attach" + pod + "/{container}", "/portForward" + pod} {
			for _, method := range []string{http.MethodGet, http.MethodPost} {
				all = append(all, Route{method, path, "", "create", "proxy", http.StatusBadRequest, "Upgrade", []int{API}})
			}
		}
	}
	return all
}
