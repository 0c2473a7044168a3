package main

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

func TestACommandGetsItsArgumentsAndInputAndAFailureSaysWhy(t *testing.T) {
	for _, c := range []struct {
		script, want string
		status       int
	}{
		{`echo "$0"; cat; echo hidden >&2`, "a; b&c\ninput", http.StatusOK},
		{"echo out; echo cause >&2; exit 7", "exit status 7: out\ncause\n\n", http.StatusInternalServerError},
	} {
		query := url.Values{"arg": {"sh", "-c", c.script, "a; b&c"}}
		reply := httptest.NewRecorder()
		routes().ServeHTTP(reply, httptest.NewRequest(http.MethodPost, "/run?"+query.Encode(), strings.NewReader("input")))
		if reply.Code != c.status || reply.Body.String() != c.want {
			t.Errorf("%s: got %d %q, want %d %q", c.script, reply.Code, reply.Body, c.status, c.want)
		}
	}
}
