//go:build linux && cgo

package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const realHeaders = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"

// assertions is a C file that compiles only if all its claims hold.
type assertions struct{ strings.Builder }

func (a *assertions) claim(format string, args ...any) {
	claim := fmt.Sprintf(format, args...)
	fmt.Fprintf(a, "_Static_assert(%s, %q);\n", claim, claim)
}

func compile(source string) error {
	cmd := exec.Command("cc", "-fsyntax-only", "-I.", "-xc", "-")
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

func needCompiler(t *testing.T, includes string) {
	t.Helper()
	testkit.Need(t, "cc, libibverbs-dev and librdmacm-dev", compile(includes))
}

// abiClaims says that every declaration in header is as in the real ones.
func abiClaims(t *testing.T, header string) string {
	t.Helper()
	var (
		constant = regexp.MustCompile(`^\tSDP_(\w+) = \w+,$`)
		opening  = regexp.MustCompile(`^struct sdp_(\w+) \{(?: // (prefix|grows))?$`)
		field    = regexp.MustCompile(`^\t[\w ]+ \*?(\w+)(?:\[\d+\])?;(?: // = ([\w.]+))?$`)
		a        assertions
		name     string
	)
	for line := range strings.SplitSeq(header, "\n") {
		if m := constant.FindStringSubmatch(line); m != nil {
			a.claim("(int)SDP_%s == (int)%[1]s", m[1])
		} else if m := opening.FindStringSubmatch(line); m != nil {
			name = m[1]
			relation := map[string]string{"": "==", "prefix": "<=", "grows": ">="}[m[2]]
			a.claim("sizeof(struct sdp_%s) %s sizeof(struct %[1]s)", name, relation)
		} else if m := field.FindStringSubmatch(line); m != nil {
			ours, theirs := m[1], m[1]
			if m[2] != "" {
				theirs = m[2]
			}
			if !strings.HasPrefix(ours, "skip") {
				a.claim("offsetof(struct sdp_%s, %s) == offsetof(struct %[1]s, %[3]s)", name, ours, theirs)
				a.claim("sizeof(((struct sdp_%s *)0)->%s) == sizeof(((struct %[1]s *)0)->%[3]s)", name, ours, theirs)
			}
		} else {
			require.Regexp(t, `^(|//.*|#.*|enum \{|\};)$`, line, "a declaration would go unchecked")
		}
	}
	return realHeaders + header + a.String()
}

func TestABI(t *testing.T) {
	needCompiler(t, realHeaders)
	header, err := os.ReadFile("abi.h")
	require.NoError(t, err)
	require.NoError(t, compile(abiClaims(t, string(header))))

	wrong := strings.NewReplacer("skip_ops1[12]", "skip_ops1[13]", "INLINE = 8", "INLINE = 4").Replace(string(header))
	err = compile(abiClaims(t, wrong))
	require.ErrorContains(t, err, "ops.post_send")
	require.ErrorContains(t, err, "IBV_SEND_INLINE")
}

func TestConstants(t *testing.T) {
	needCompiler(t, realHeaders)
	var a assertions
	for name, value := range map[string]Status{
		"SUCCESS": StatusSuccess, "LOC_LEN_ERR": StatusLocalLength, "LOC_PROT_ERR": StatusLocalProtection, "WR_FLUSH_ERR": StatusFlushed,
		"REM_INV_REQ_ERR": StatusRemoteInvalid, "REM_ACCESS_ERR": StatusRemoteAccess, "REM_OP_ERR": StatusRemoteOperation,
		"RETRY_EXC_ERR": StatusRetryExceeded, "RNR_RETRY_EXC_ERR": StatusRNRRetryExceeded, "GENERAL_ERR": Status(len(statusNames) - 1),
	} {
		a.claim("IBV_WC_%s == %d", name, value)
	}
	for name, value := range map[string]EventType{
		"ADDR_RESOLVED": EventAddrResolved, "ADDR_ERROR": EventAddrError, "ROUTE_RESOLVED": EventRouteResolved, "ROUTE_ERROR": EventRouteError,
		"CONNECT_REQUEST": EventConnectRequest, "CONNECT_ERROR": EventConnectError, "UNREACHABLE": EventUnreachable, "REJECTED": EventRejected,
		"ESTABLISHED": EventEstablished, "DISCONNECTED": EventDisconnected, "DEVICE_REMOVAL": EventDeviceRemoval,
		"ADDR_CHANGE": EventAddrChange, "TIMEWAIT_EXIT": EventTimewaitExit,
	} {
		a.claim("RDMA_CM_EVENT_%s == %d", name, value)
	}
	for name, value := range map[string]AsyncType{
		"CQ_ERR": AsyncCQError, "QP_FATAL": AsyncQPFatal, "QP_REQ_ERR": AsyncQPRequestError, "QP_ACCESS_ERR": AsyncQPAccessError,
		"COMM_EST": AsyncCommEstablished, "DEVICE_FATAL": AsyncDeviceFatal, "PORT_ACTIVE": AsyncPortActive, "PORT_ERR": AsyncPortError,
		"WQ_FATAL": AsyncType(len(asyncNames) - 1),
	} {
		a.claim("IBV_EVENT_%s == %d", name, value)
	}
	for code := 1; code <= maxMTUCode; code++ {
		a.claim("IBV_MTU_%d == %d", mtuBytes(code), code)
	}
	require.NoError(t, compile(realHeaders+a.String()))
}

// C reads and writes these Go structs in place.
func TestWorkLayout(t *testing.T) {
	const include = "#include \"datapath.h\"\n"
	needCompiler(t, include)
	var a assertions
	for _, tc := range []struct {
		goType reflect.Type
		name   string
		fields []string
	}{
		{reflect.TypeFor[SendRequest](), "go_send", []string{"id", "data", "lkey", "op", "signal", "inlined", "remote_addr", "rkey", "imm"}},
		{reflect.TypeFor[RecvRequest](), "go_recv", []string{"id", "data", "lkey"}},
		{reflect.TypeFor[Completion](), "go_completion", []string{"id", "status", "len", "imm", "has_imm"}},
	} {
		require.Len(t, tc.fields, tc.goType.NumField())
		a.claim("sizeof(struct %s) == %d", tc.name, tc.goType.Size())
		for i, field := range tc.fields {
			a.claim("offsetof(struct %s, %s) == %d", tc.name, field, tc.goType.Field(i).Offset)
		}
	}
	require.NoError(t, compile(include+a.String()))
}
