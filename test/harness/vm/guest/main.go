// Command guest runs inside a virtual machine, and does there what package machine asks.
// It trusts every caller: the machine's only network is a lab's bridge.
//
//	guest ADDRESS
//
//	POST /run?arg=…&arg=…   runs a command on the request's body, and replies with its standard output
//	GET /file?path=…        replies with a file, which costs no process
//
// A failure has the status 500, and its cause as the body.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"syscall"
	"time"
)

func main() {
	if err := serve(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "guest:", err)
		os.Exit(1)
	}
}

func serve(args []string) error {
	if len(args) != 1 {
		return errors.New("give the address to listen on")
	}
	listener, err := net.Listen("tcp4", args[0])
	if err != nil {
		return err
	}
	if err := notify(); err != nil {
		return fmt.Errorf("notify systemd: %w", err)
	}
	server := http.Server{Handler: routes(), ReadHeaderTimeout: time.Minute}
	return server.Serve(listener)
}

func notify() error {
	conn, err := net.Dial("unixgram", os.Getenv("NOTIFY_SOCKET"))
	if err != nil {
		return err
	}
	_, err = conn.Write([]byte("READY=1"))
	return errors.Join(err, conn.Close(), os.Unsetenv("NOTIFY_SOCKET"))
}

func routes() http.Handler {
	mux := http.NewServeMux()
	for pattern, do := range map[string]func(*http.Request) ([]byte, error){"POST /run": run, "GET /file": read} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			out, err := do(r)
			if err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
				return
			}
			_, _ = w.Write(out) // the caller may have gone
		})
	}
	return mux
}

func read(r *http.Request) ([]byte, error) { return os.ReadFile(r.URL.Query().Get("path")) }

func run(r *http.Request) ([]byte, error) {
	command := r.URL.Query()["arg"]
	if len(command) == 0 {
		return nil, errors.New("no command")
	}
	cmd := exec.CommandContext(r.Context(), command[0], command[1:]...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = r.Body, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Minute
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%w: %s%s", err, out, stderr.Bytes())
	}
	return out, nil
}
