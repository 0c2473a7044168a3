package server

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
)

// subresources returns the subresources of the Node that open a path. Any one of them will do.
func subresources(path string) []string {
	switch first := firstPart(path); first {
	case "pods", "runningpods":
		return []string{"pods", "proxy"}
	case "healthz", "configz":
		return []string{first, "proxy"}
	case "stats", "metrics", "checkpoint":
		return []string{first}
	case "logs":
		return []string{"log"}
	default:
		return []string{"proxy"}
	}
}

func firstPart(path string) string {
	first, _, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	return first
}

// verb returns the API's verb for a request, or "" if it has none.
func verb(method, path string) string {
	// A WebSocket opens with GET, but a right to read must not be a right to run commands.
	switch firstPart(path) {
	case "exec", "attach", "portForward":
		return "create"
	}
	switch method {
	case http.MethodGet, http.MethodHead:
		return "get"
	case http.MethodPost:
		return "create"
	case http.MethodPut:
		return "update"
	case http.MethodPatch:
		return "patch"
	case http.MethodDelete:
		return "delete"
	default:
		return ""
	}
}

// authorize returns nil if the user may make the request, and otherwise the reply.
func (g *guard) authorize(r *http.Request, user authenticationv1.UserInfo) error {
	if g.authz.Mode == kubeletv1beta1.KubeletAuthorizationModeAlwaysAllow {
		return nil
	}
	action, choices := verb(r.Method, r.URL.Path), subresources(r.URL.Path)
	for _, subresource := range choices {
		allowed, err := g.allowed(r.Context(), user, action, subresource)
		if err != nil {
			slog.Warn("Cannot review a user's access", "user", user.Username, "verb", action, "subresource", subresource, "err", err)
			return refuse(http.StatusInternalServerError, "Authorization error (user=%s, verb=%s, resource=nodes, subresource=%s)", user.Username, action, subresource)
		}
		if allowed {
			return nil
		}
	}
	return refuse(http.StatusForbidden, "Forbidden (user=%s, verb=%s, resource=nodes, subresource(s)=%v)\n", user.Username, action, choices)
}

func (g *guard) allowed(ctx context.Context, user authenticationv1.UserInfo, action, subresource string) (bool, error) {
	if g.reviews == nil {
		return false, nil
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: action, Version: "v1", Resource: "nodes", Subresource: subresource, Name: g.nodeName,
		},
	}
	for key, values := range user.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	question, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	return g.rights.get(ctx, question, func(ctx context.Context) (bool, time.Duration, error) {
		reply, err := g.reviews.ReviewAccess(ctx, &authorizationv1.SubjectAccessReview{Spec: spec})
		switch {
		case err != nil:
			return false, 0, err
		case reply.Status.Allowed && !reply.Status.Denied:
			return true, g.authz.Webhook.CacheAuthorizedTTL.Duration, nil
		default:
			return false, g.authz.Webhook.CacheUnauthorizedTTL.Duration, nil
		}
	})
}
