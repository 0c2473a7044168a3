package credentials

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"hash/crc32"
	"math"
	"net"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// lookEvery limits each wait, since the clock may be set and files replaced meanwhile.
const lookEvery = time.Minute

// names are what a certificate is asked to say.
type names struct {
	node string
	// hosts holds DNS names and IP addresses, sorted.
	hosts []string
}

func (n names) equal(other names) bool {
	return n.node == other.node && slices.Equal(n.hosts, other.hosts)
}

func (n names) template() *x509.CertificateRequest {
	t := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + n.node, Organization: []string{"system:nodes"}}}
	for _, host := range n.hosts {
		if ip := net.ParseIP(host); ip != nil {
			t.IPAddresses = append(t.IPAddresses, ip)
		} else {
			t.DNSNames = append(t.DNSNames, host)
		}
	}
	return t
}

// in reports whether a certificate has all the names. It may have more.
func (n names) in(leaf *x509.Certificate) bool {
	subject := n.template().Subject
	return leaf.Subject.CommonName == subject.CommonName && slices.Contains(leaf.Subject.Organization, subject.Organization[0]) &&
		!slices.ContainsFunc(n.hosts, func(host string) bool { return leaf.VerifyHostname(host) != nil })
}

// An issue is a certificate that this process obtained.
type issue struct {
	leaf  *x509.Certificate
	asked names
	at    time.Time
}

// renewAt returns when to replace a certificate: the zero time for "at once".
func renewAt(leaf *x509.Certificate, want names, last issue) time.Time {
	if leaf == nil {
		return time.Time{}
	}
	// To ask again for what the signer has just left out would never end.
	justIssued := leaf.Equal(last.leaf) && want.equal(last.asked)
	if !justIssued && !want.in(leaf) {
		return time.Time{}
	}
	// Between 70% and 90% of its life, so that nodes which joined together drift apart.
	share := 0.7 + 0.2*float64(crc32.ChecksumIEEE(leaf.Raw))/math.MaxUint32
	due := leaf.NotBefore.Add(time.Duration(share * float64(leaf.NotAfter.Sub(leaf.NotBefore))))
	// A short, backdated certificate can be past that point on arrival.
	if earliest := last.at.Add(max(leaf.NotAfter.Sub(last.at)/2, time.Second)); justIssued && due.Before(earliest) {
		return earliest
	}
	return due
}

func expired(leaf *x509.Certificate) bool { return leaf != nil && time.Now().After(leaf.NotAfter) }

// ttlGauge shows the life left to a certificate, which may be nil.
func ttlGauge(role string, current func() *x509.Certificate) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "kubelet_certificate_manager_" + role + "_ttl_seconds",
		Help: "Seconds until the " + role + " certificate expires: negative if it has, and +Inf if there is none.",
	}, func() float64 {
		if leaf := current(); leaf != nil {
			return math.Trunc(time.Until(leaf.NotAfter).Seconds())
		}
		return math.Inf(1)
	})
}
