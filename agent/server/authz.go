package server

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
)

// subresources returns the Node subresources that grant access to a path. Permission on any one of them is enough.
func subresources(path string) []string {
	switch first := firstPart(path); first {
	case "pods", "runningpods":
		return []string{"pods", "proxy"}
	case "healthz", "configz":
		return []string{first, "proxy"}
	case "stats", "metrics", "checkpoint", "statusz":
		return []string{first}
	case "flagz":
		return []string{"configz"}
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

// verb returns the authorization verb for a request, or "" if it has none.
func verb(method, path string) string {
	// A WebSocket upgrade is a GET, but permission to get must not allow running commands.
	switch firstPart(path) {
	case "exec", "attach", "portForward":
		return "create"
	}
	return map[string]string{
		http.MethodGet: "get", http.MethodHead: "get", http.MethodPost: "create",
		http.MethodPut: "update", http.MethodPatch: "patch", http.MethodDelete: "delete",
	}[method]
}

// authorize returns nil if the user may make the request, and otherwise the error to respond with.
func (f *authFilter) authorize(r *http.Request, user authenticationv1.UserInfo) error {
	if f.authz.Mode == kubeletv1beta1.KubeletAuthorizationModeAlwaysAllow {
		return nil
	}
	action, choices := verb(r.Method, r.URL.Path), subresources(r.URL.Path)
	if f.gates.TurnedOff("KubeletFineGrainedAuthz") && slices.Contains(choices, "proxy") {
		choices = []string{"proxy"}
	}
	for _, subresource := range choices {
		allowed, err := f.allowed(r.Context(), user, action, subresource)
		if err != nil {
			slog.Warn("Cannot review a user's access", "user", user.Username, "verb", action, "subresource", subresource, "err", err)
			return statusErrorf(http.StatusInternalServerError, "Authorization error (user=%s, verb=%s, resource=nodes, subresource=%s)", user.Username, action, subresource)
		}
		if allowed {
			return nil
		}
	}
	return statusErrorf(http.StatusForbidden, "Forbidden (user=%s, verb=%s, resource=nodes, subresource(s)=%v)\n", user.Username, action, choices)
}

// mayExec reports whether a request's caller may run commands in the node's containers.
func (f *authFilter) mayExec(ctx context.Context) bool {
	if f.authz.Mode == kubeletv1beta1.KubeletAuthorizationModeAlwaysAllow {
		return true
	}
	user, known := ctx.Value(userKey{}).(authenticationv1.UserInfo)
	if !known {
		return false
	}
	allowed, err := f.allowed(ctx, user, "create", "proxy")
	return err == nil && allowed
}

func (f *authFilter) allowed(ctx context.Context, user authenticationv1.UserInfo, action, subresource string) (bool, error) {
	if f.accessReviews == nil {
		return false, nil
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: action, Version: "v1", Resource: "nodes", Subresource: subresource, Name: f.nodeName,
		},
	}
	for key, values := range user.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	request, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	return f.decisions.get(ctx, request, func(ctx context.Context) (bool, time.Duration, error) {
		reply, err := f.accessReviews.ReviewAccess(ctx, &authorizationv1.SubjectAccessReview{Spec: spec})
		switch {
		case err != nil:
			return false, 0, err
		case reply.Status.Allowed && !reply.Status.Denied:
			return true, f.authz.Webhook.CacheAuthorizedTTL.Duration, nil
		default:
			return false, f.authz.Webhook.CacheUnauthorizedTTL.Duration, nil
		}
	})
}
