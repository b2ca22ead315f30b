package dev.statestore.hook;

import static java.util.stream.Collectors.toCollection;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.instrument.Instrumentation;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;
import org.objectweb.asm.ClassReader;
import org.objectweb.asm.ClassVisitor;
import org.objectweb.asm.MethodVisitor;
import org.objectweb.asm.Opcodes;

/** Instruments stubs of the engine classes, and checks the hook calls that {@link Rewriter} names in strings. */
final class RewriterTest extends HookTestBase {
    private static final String HOOK_PACKAGE = "dev/statestore/hook/";
    private static final String RUNTIME = "org/apache/flink/runtime/";
    private static final String STATE = "org/apache/spark/sql/execution/streaming/state/";
    private static final String OBJECT = "Ljava/lang/Object;";
    private static final String STRING = "Ljava/lang/String;";
    private static final String PATH = "Ljava/nio/file/Path;";
    private static final String HADOOP_PATH = "Lorg/apache/hadoop/fs/Path;";
    private static final String HANDLE = "Lorg/apache/flink/runtime/state/StreamStateHandle;";
    private static final String REGISTRY = "Lorg/apache/flink/core/fs/CloseableRegistry;";

    private enum Role { WORKER, COORDINATOR }

    /** Each of {@code expectedCalls} names a hook method and the local variable slots that are passed to it. */
    private record Case(Role role, StubClass stub, List<String> expectedCalls) {
        Case(Role role, StubClass stub, String... expectedCalls) {
            this(role, stub, List.of(expectedCalls));
        }

        byte[] instrumentClass(StubClass input) throws Exception {
            return role == Role.WORKER
                    ? Agent.instrumentWorkerClass(null, input.getName(), input.toBytecode())
                    : Agent.instrumentCoordinatorClass(input.getName(), input.toBytecode());
        }

        @Override
        public String toString() {
            return stub.getName();
        }
    }

    private record HookCall(String className, String methodName, String descriptor, List<Integer> slots) {}

    static List<Case> listCases() {
        List<Case> cases = new ArrayList<>(List.of(
                new Case(Role.WORKER,
                        new StubClass("org/apache/flink/contrib/streaming/state/RocksDBStateDownloader")
                                .addMethod("downloadDataForStateHandle(" + PATH + HANDLE + REGISTRY + ")V"),
                        "FlinkHook.serveFromCache[2, 1, 3]"),
                new Case(Role.WORKER,
                        new StubClass("org/apache/flink/state/rocksdb/RocksDBStateDownloader")
                                .addMethod("downloadDataForStateHandle(" + HANDLE + PATH + REGISTRY + ")V")
                                .addMethod("canCopyPaths(Lorg/apache/flink/runtime/state/"
                                        + "IncrementalKeyedStateHandle$HandleAndLocalPath;)Z"),
                        "FlinkHook.serveFromCache[1, 2, 3]", "FlinkHook.shouldCopyInBulk[1]"),
                new Case(Role.WORKER,
                        new StubClass("org/rocksdb/RocksDBException").addMethod("<init>(" + STRING + ")V"),
                        "RocksDbHook.onRocksDbException[0]"),
                new Case(Role.WORKER,
                        new StubClass(STATE + "RocksDB")
                                .addCall(Opcodes.INVOKEVIRTUAL, "org/rocksdb/Options",
                                        "setTableFormatConfig(Lorg/rocksdb/TableFormatConfig;)Lorg/rocksdb/Options;")
                                .addCall(Opcodes.INVOKESTATIC, "org/rocksdb/RocksDB",
                                        "open(Lorg/rocksdb/Options;" + STRING + ")Lorg/rocksdb/RocksDB;"),
                        "RocksDbHook.applyOptions[]", "RocksDbHook.applyOptions[]"),
                new Case(Role.WORKER,
                        new StubClass(STATE + "RocksDBMemoryManager$")
                                .addCall(Opcodes.INVOKESPECIAL, "org/rocksdb/LRUCache", "<init>(JIZD)V")),
                new Case(Role.WORKER,
                        new StubClass(STATE + "RocksDBFileManager")
                                .addCall(Opcodes.INVOKEVIRTUAL, "org/apache/hadoop/fs/FileSystem",
                                        "copyToLocalFile(" + HADOOP_PATH + HADOOP_PATH + ")V"),
                        "SparkExecutorHook.copyToLocalFile[]"),
                new Case(Role.WORKER,
                        new StubClass(STATE + "StateStoreConf").addMethod("sqlConfs()Lscala/collection/immutable/Map;"),
                        "SparkSettingsHook.applyExecutorSettings[]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/flink/runtime/resourcemanager/ResourceManager")
                                .addMethod("registerTaskExecutorInternal(" + OBJECT + OBJECT + ")" + OBJECT)
                                .addMethod("closeTaskManagerConnection(" + OBJECT + OBJECT + ")Ljava/util/Optional;"),
                        "FlinkCoordinatorHook.onWorkerRegistered[0, 1, 2]",
                        "FlinkCoordinatorHook.onWorkerDisconnected[1]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/flink/runtime/executiongraph/failover/"
                                + "ExponentialDelayRestartBackoffTimeStrategy")
                                .addMethod("notifyFailure(Ljava/lang/Throwable;)Z"),
                        "FlinkCoordinatorHook.onFailure[0, 1]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/flink/runtime/resourcemanager/active/ActiveResourceManager")
                                .addMethod("checkResourceDeclarations()V"),
                        "FlinkWorkerRequestHook.delayWorkerRequests[0]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/spark/HeartbeatReceiver")
                                .addMethod("onExecutorAdded(" + OBJECT + ")V")
                                .addMethod("removeExecutor(" + STRING + ")Lscala/Option;"),
                        "SparkLivenessHook.onExecutorAdded[0, 1]", "SparkLivenessHook.onExecutorRemoved[1]"),
                new Case(Role.COORDINATOR,
                        new StubClass(STATE + "StateStoreCoordinatorRef")
                                .addMethod("getLocation(" + OBJECT + ")Lscala/Option;"),
                        "SparkDriverHook.onLocationQuery[0, 1]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/spark/sql/streaming/StreamingQueryListener$QueryProgressEvent")
                                .addMethod("<init>(" + OBJECT + ")V"),
                        "SparkProgressHook.onQueryProgress[0]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/spark/SparkConf").addMethod("validateSettings()V"),
                        "SparkSettingsHook.applyDriverSettings[0]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/spark/rdd/RDD")
                                .addMethod("preferredLocations(" + OBJECT + ")Lscala/collection/immutable/Seq;"),
                        "SparkDriverHook.getPreferredLocations[0, 1]"),
                new Case(Role.COORDINATOR,
                        new StubClass("org/apache/spark/scheduler/TaskSetManager")
                                .addMethod("isTaskExcludededOnExecOrNode(I" + STRING + STRING + ")Z"),
                        "SparkDriverHook.isTaskExcluded[0, 1, 2]")));
        for (String packagePath : List.of("contrib/streaming/state", "state/rocksdb")) {
            cases.add(new Case(Role.WORKER,
                    new StubClass("org/apache/flink/" + packagePath + "/RocksDBResourceContainer")
                            .addMethod("getDbOptions()Lorg/rocksdb/DBOptions;")
                            .addMethod("getColumnOptions()Lorg/rocksdb/ColumnFamilyOptions;"),
                    "RocksDbHook.applyOptions[]", "RocksDbHook.applyOptions[]"));
        }
        for (String packagePath : List.of("streaming", "streaming/sinks")) {
            cases.add(new Case(Role.COORDINATOR,
                    new StubClass("org/apache/spark/sql/execution/" + packagePath + "/FileStreamSink")
                            .addMethod("addBatch(J" + OBJECT + ")V"),
                    "SparkFileSinkHook.onBatchAdded[0, 1]"));
        }
        cases.addAll(listFlinkSlotCases());
        return cases;
    }

    private static List<Case> listFlinkSlotCases() {
        String twoObjects = OBJECT + OBJECT;
        return List.of(
                new Case(Role.WORKER,
                        new StubClass(RUNTIME + "taskexecutor/TaskExecutor")
                                .addMethod("allocateSlot(" + twoObjects + twoObjects + ")V")
                                .addMethod("canBeReleased()Ljava/util/concurrent/CompletableFuture;"),
                        "FlinkReserveHook.resolveSlotProfile[4, 0]", "FlinkReserveHook.onSlotAllocated[0, 3]",
                        "FlinkReserveHook.canBeReleased[0]"),
                new Case(Role.WORKER,
                        new StubClass(RUNTIME + "taskexecutor/slot/TaskSlotTableImpl")
                                .addMethod("createSlotReport(" + OBJECT + ")" + OBJECT)
                                .addMethod("markSlotInactive(" + twoObjects + ")Z"),
                        "FlinkReserveHook.removeReserveSlots[]", "FlinkReserveHook.onSlotInactive[0, 1]"),
                new Case(Role.WORKER,
                        new StubClass(RUNTIME + "memory/MemoryManager")
                                .addMethod("getSharedMemoryResourceForManagedMemory(" + twoObjects + "D)" + OBJECT)
                                .addMethod("getExternalSharedMemoryResource(" + twoObjects + "J)" + OBJECT),
                        "FlinkReserveHook.selectMemoryManager[0, 1]", "FlinkReserveHook.selectMemoryManager[0, 1]"),
                new Case(Role.COORDINATOR,
                        new StubClass(RUNTIME + "jobmaster/JobMaster")
                                .addMethod("onStart()V").addMethod("onStop()" + OBJECT),
                        "FlinkJobHook.onJobStarted[0]", "FlinkJobHook.onJobStopped[0]"),
                new Case(Role.COORDINATOR,
                        new StubClass(RUNTIME + "jobmaster/slotpool/DefaultDeclarativeSlotPool")
                                .addMethod("matchOfferWithOutstandingRequirements(" + twoObjects + twoObjects + ")V")
                                .addMethod("releaseSlots(L" + RUNTIME + "clusterframework/types/ResourceID;)V")
                                .addMethod("releaseSlots(Ljava/lang/Iterable;)V")
                                .addMethod("releaseIdleSlots(J)V"),
                        "FlinkJobHook.selectOfferMatcher[4, 0, 1]", "FlinkJobHook.onWorkerLost[0]",
                        "FlinkJobHook.onIdleSlotCheck[0]"),
                new Case(Role.COORDINATOR,
                        new StubClass(RUNTIME + "scheduler/DefaultScheduler")
                                .addMethod("cancelTasksAsync(" + OBJECT + ")Ljava/util/concurrent/CompletableFuture;"),
                        "FlinkSchedulerHook.delayRestart[0]"),
                new Case(Role.COORDINATOR,
                        new StubClass(RUNTIME + "scheduler/SlotSharingExecutionSlotAllocator")
                                .addMethod("allocateSharedSlots(" + twoObjects + ")Ljava/util/Map;"),
                        "FlinkSchedulerHook.wrapProfileRetriever[2, 0]"),
                new Case(Role.COORDINATOR,
                        new StubClass(RUNTIME + "scheduler/adaptive/Restarting")
                                .addMethod("<init>(" + OBJECT + ")V")
                                .addMethod("onGloballyTerminalState(" + OBJECT + ")V"),
                        "FlinkSchedulerHook.onAdaptiveRestart[0]", "FlinkSchedulerHook.delayAdaptiveRestart[0, 1]"),
                new Case(Role.COORDINATOR,
                        new StubClass(RUNTIME + "scheduler/adaptive/allocator/SlotSharingSlotAllocator")
                                .addMethod("determineParallelism(" + twoObjects + ")Ljava/util/Optional;")
                                .addMethod("determineParallelismAndCalculateAssignment(" + twoObjects + ")" + OBJECT),
                        "FlinkSchedulerHook.removeSurplusSlots[2, 0]", "FlinkSchedulerHook.applyRoutes[0, 2]"));
    }

    @BeforeEach
    void enableFlinkOptions() throws Exception {
        setEnvironmentVariable("STATESTORE_ROCKSDB", "setMaxBackgroundJobs=4");
        setEnvironmentVariable(FlinkReserveHook.RESERVE_VARIABLE, "1 0 0");
    }

    @ParameterizedTest
    @MethodSource("listCases")
    void instrumentedClassCallsPublicStaticHookMethods(Case testCase) throws Exception {
        List<String> actualCalls = new ArrayList<>();
        for (HookCall call : findHookCalls(testCase.instrumentClass(testCase.stub()))) {
            Class<?> hookClass = Class.forName(call.className());
            MethodType type = MethodType.fromMethodDescriptorString(call.descriptor(), hookClass.getClassLoader());
            // Throws unless the class and the method are public, and the method is static and has this descriptor.
            MethodHandles.publicLookup().findStatic(hookClass, call.methodName(), type);
            actualCalls.add(hookClass.getSimpleName() + "." + call.methodName() + call.slots());
        }
        assertEquals(testCase.expectedCalls(), actualCalls);
    }

    @ParameterizedTest
    @MethodSource("listCases")
    void instrumentedClassPassesBytecodeVerification(Case testCase) throws Exception {
        byte[] bytecode = testCase.instrumentClass(testCase.stub());
        ClassLoader loader = new ClassLoader(getClass().getClassLoader()) {
            @Override
            protected Class<?> findClass(String name) {
                return defineClass(name, bytecode, 0, bytecode.length);
            }
        };
        // Initializing the class runs the verifier.
        Class.forName(testCase.stub().getName().replace('/', '.'), true, loader);
    }

    @ParameterizedTest
    @MethodSource("listCases")
    void classWithoutTheExpectedMethodIsRejected(Case testCase) {
        StubClass unknownVersion = new StubClass(testCase.stub().getName()).addMethod("otherMethod()V");
        assertThrows(UnsupportedOperationException.class, () -> testCase.instrumentClass(unknownVersion));
    }

    /** Fails for a new callback until {@link #listCases} has a case for it. */
    @Test
    void casesCoverEveryPublicHookMethod() throws Exception {
        Set<String> publicMethods = new TreeSet<>();
        try (Stream<Path> sources = Files.list(Path.of("src/main/java", HOOK_PACKAGE))) {
            for (Path source : sources.toList()) {
                String className = HOOK_PACKAGE.replace('/', '.') + source.getFileName().toString().split("\\.")[0];
                for (Method method : Class.forName(className).getMethods()) {
                    if (Modifier.isStatic(method.getModifiers()) && !method.getName().equals("premain")) {
                        publicMethods.add(method.getDeclaringClass().getSimpleName() + "." + method.getName());
                    }
                }
            }
        }
        assertEquals(publicMethods, listCases().stream()
                .flatMap(testCase -> testCase.expectedCalls().stream())
                .map(call -> call.substring(0, call.indexOf('[')))
                .collect(toCollection(TreeSet::new)));
    }

    @Test
    void manifestNamesClassWithPremain() throws Exception {
        Matcher entry = Pattern.compile("<Premain-Class>(.*)</").matcher(Files.readString(Path.of("pom.xml")));
        assertTrue(entry.find());
        MethodType type = MethodType.methodType(void.class, String.class, Instrumentation.class);
        MethodHandles.publicLookup().findStatic(Class.forName(entry.group(1)), "premain", type);
    }

    @Test
    void classOfTheOtherRoleIsNotInstrumented() throws Exception {
        for (Case testCase : listCases()) {
            Role otherRole = testCase.role() == Role.WORKER ? Role.COORDINATOR : Role.WORKER;
            assertNull(new Case(otherRole, testCase.stub()).instrumentClass(testCase.stub()), testCase.toString());
        }
    }

    private static List<HookCall> findHookCalls(byte[] bytecode) {
        List<HookCall> calls = new ArrayList<>();
        List<Integer> loadedSlots = new ArrayList<>();
        MethodVisitor collector = new MethodVisitor(Opcodes.ASM9) {
            @Override
            public void visitVarInsn(int opcode, int slot) {
                if (opcode != Opcodes.ASTORE) {
                    loadedSlots.add(slot);
                }
            }

            @Override
            public void visitMethodInsn(int opcode, String owner, String name, String descriptor, boolean isInterface) {
                if (owner.startsWith("dev/")) {
                    assertEquals(Opcodes.INVOKESTATIC, opcode);
                    calls.add(new HookCall(owner.replace('/', '.'), name, descriptor, List.copyOf(loadedSlots)));
                }
                loadedSlots.clear();
            }
        };
        new ClassReader(bytecode).accept(new ClassVisitor(Opcodes.ASM9) {
            @Override
            public MethodVisitor visitMethod(
                    int access, String name, String descriptor, String signature, String[] exceptions) {
                return collector;
            }
        }, 0);
        return calls;
    }
}
