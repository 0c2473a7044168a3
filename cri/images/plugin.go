package images

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// pluginTimeout bounds all that one provider does for one pull.
const pluginTimeout = time.Minute

type pluginRequest struct {
	metav1.TypeMeta
	Image       string            `json:"image"`
	Token       string            `json:"serviceAccountToken,omitempty"`
	Annotations map[string]string `json:"serviceAccountAnnotations,omitempty"`
}

type pluginReply struct {
	metav1.TypeMeta
	CacheKeyType  string                `json:"cacheKeyType"`
	CacheDuration *metav1.Duration      `json:"cacheDuration"`
	Auth          map[string]credential `json:"auth"`
}

// run executes the provider's program, with a request on its stdin and a response on its stdout.
func (p *provider) run(ctx context.Context, id identity, repository string) (*pluginReply, error) {
	request, err := json.Marshal(pluginRequest{
		TypeMeta: metav1.TypeMeta{APIVersion: p.APIVersion, Kind: "CredentialProviderRequest"},
		Image:    repository, Token: id.token, Annotations: id.annotations,
	})
	if err != nil {
		return nil, err
	}
	// The run is shared and outlives the caller that began it, so it needs a deadline of its own.
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	stdout, stderr := &limitedBuffer{limit: maxFileSize}, &limitedBuffer{limit: 4 << 10}
	cmd := exec.CommandContext(ctx, p.program, p.Args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(append(request, '\n')), stdout, stderr
	cmd.WaitDelay = time.Second // a child that it leaves behind may hold the pipes
	cmd.Env = os.Environ()
	for _, variable := range p.Env {
		cmd.Env = append(cmd.Env, variable.Name+"="+variable.Value)
	}
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return nil, fmt.Errorf("run %s: %w: %s", p.program, err, bytes.TrimSpace(stderr.data))
	}
	if stdout.truncated {
		return nil, fmt.Errorf("its output exceeds %d bytes", maxFileSize)
	}
	var reply pluginReply
	if json.Unmarshal(stdout.data, &reply) != nil {
		// The decoder's error could quote a password.
		return nil, errors.New("its output is not a CredentialProviderResponse in JSON")
	}
	if reply.Kind != "CredentialProviderResponse" || reply.APIVersion != p.APIVersion {
		return nil, fmt.Errorf("it returned %q of %q; want CredentialProviderResponse of %s", reply.Kind, reply.APIVersion, p.APIVersion)
	}
	return &reply, nil
}

// A limitedBuffer keeps the first limit bytes that are written to it, and discards the rest.
type limitedBuffer struct {
	limit     int
	data      []byte
	truncated bool
}

func (b *limitedBuffer) Write(data []byte) (int, error) {
	n := min(len(data), b.limit-len(b.data))
	b.data, b.truncated = append(b.data, data[:n]...), b.truncated || n < len(data)
	return len(data), nil
}
