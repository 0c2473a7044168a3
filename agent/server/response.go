package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// A route is a handler that may return an error, but only before it has written anything. The error becomes the
// response, with the code of a statusError or else 500.
type route func(http.ResponseWriter, *http.Request) error

func (handle route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := handle(w, r)
	if err == nil {
		return
	}
	code := http.StatusInternalServerError
	if known, ok := errors.AsType[*statusError](err); ok {
		code = known.code
	}
	// The API server quotes the body in its own errors, so unlike http.Error this adds no newline.
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_, _ = io.WriteString(w, err.Error())
}

// A statusError is an error with an HTTP status code.
type statusError struct {
	code    int
	message string
}

func (r *statusError) Error() string { return r.message }

func statusErrorf(code int, format string, args ...any) error {
	return &statusError{code, fmt.Sprintf(format, args...)}
}

func writeJSON[T any](w http.ResponseWriter, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(data) // It fails only if the client has disconnected.
	return nil
}
